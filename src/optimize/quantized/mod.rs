//! Finds matmuls and convs of dequantised operands, whoever spelled them, and has them read the codes.
//!
//! | left operand | right operand | becomes |
//! | --- | --- | --- |
//! | Bytes with one scale | Bytes with a scale for each column | An [integer] GEMM, scaled in its epilogue |
//! | Any other | Constant codes with a scale for each block | A float GEMM of [encoded](encode) weights |

mod affine;
mod encode;
mod integer;
mod strides;

use self::affine::Affine;
use super::rewrite::{rewrite, unbroadcast};
use super::simplify::unexpanded;
use crate::error::Result;
use crate::graph::{Convolution, Dag, Node, Op};
use crate::tensor::{DType, Dim};

/// A matmul or a conv.
struct Gemm<'g> {
    conv: Option<Convolution>,
    lhs: Node<'g>,
    /// In a matmul, without its broadcast along the batch.
    rhs: Node<'g>,
    /// The result, as the plain op.
    plain: Node<'g>,
    has_constant_rhs: bool,
}

impl<'g> Gemm<'g> {
    fn groups(&self) -> i64 {
        self.conv.as_ref().map_or(1, |conv| conv.groups)
    }

    /// A node of the right operand's shape as `[.., columns, K]`, where K is the taps and then the channels.
    fn by_columns(&self, node: Node<'g>) -> Result<Node<'g>> {
        Ok(if self.conv.is_some() {
            node.move_axis(1, node.rank() - 1)?.flatten(1)
        } else {
            node.transpose(-1, -2)
        })
    }

    /// The same op on other operands. A conv's result keeps its sizes, but for its channels.
    fn apply(&self, conv: Option<&Convolution>, lhs: Node<'g>, rhs: Node<'g>) -> Result<Node<'g>> {
        let Some(conv) = conv else { return Ok(lhs.matmul(rhs)) };
        lhs.graph().push(
            Op::Conv(conv.clone()),
            &[lhs, rhs],
            lhs.dtype(),
            self.plain.shape().with(1, rhs.dim(0)),
        )
    }
}

pub(super) fn recognise_quantized(dag: &Dag) -> Result<Dag> {
    rewrite(dag, |rewriter, id| {
        let conv = match &dag[id].op {
            _ if rewriter.constant[id.index()] || dag[id].dtype == DType::F64 => return Ok(None),
            Op::MatMul => None,
            Op::Conv(conv) => Some(conv.clone()),
            _ => return Ok(None),
        };
        let [lhs, whole] = rewriter.operands(id)[..] else { return Ok(None) };
        let is_matrix =
            |rhs: &Node<'_>| conv.is_none() && [-2, -1].iter().all(|&it| rhs.dim(it) == whole.dim(it));
        let rhs = Some(unexpanded(whole)).filter(is_matrix).unwrap_or(whole);
        let Some(weights) = Affine::of(rhs)?.filter(|_| rhs.shape().elements() != Dim::ZERO) else {
            return Ok(None);
        };
        let (plain, has_constant_rhs) = (
            rewriter.copy_with(id, &[lhs, whole])?,
            rewriter.constant[unbroadcast(dag, dag[id].operands[1]).index()],
        );
        let gemm = Gemm { conv, lhs, rhs, plain, has_constant_rhs };
        let rewritten = match integer::rewritten(&gemm, weights)? {
            Some(node) => Some(node),
            None => encode::rewritten(&gemm, weights)?,
        };
        Ok(rewritten.or(Some(plain)))
    })
}
