//! Losses.

use crate::error::ensure;
use crate::graph::{Node, Operand};
use crate::tensor::DType;

impl<'g> Node<'g> {
    /// The mean cross-entropy of these logits, whose last axis is the classes, against integer
    /// `labels` with the shape of the other axes. A label that is no class fails the run.
    #[track_caller]
    pub fn cross_entropy(self, labels: impl Operand<'g>) -> Self {
        self.graph.op("cross_entropy", || {
            let labels = self.graph.operand(labels, None)?;
            let fits = labels.dtype().is_integer() && labels.rank() + 1 == self.rank();
            ensure!(
                fits,
                Graph,
                "the labels of {self:?} must be integers with one axis less, not {labels:?}"
            );
            // Negative labels would count from the end.
            let labels = labels.cast(DType::I64).unsqueeze(-1);
            let labels = labels.less(0).select(self.dim(-1), labels);
            Ok(-self.log_softmax(-1).gather(-1, labels).mean(..))
        })
    }

    /// The mean of the squared differences from `target`.
    #[track_caller]
    pub fn mean_squared_error(self, target: impl Operand<'g>) -> Self {
        self.graph.op("mean_squared_error", || {
            let difference = self - self.alike(target)?.expand(self.shape());
            Ok((difference * difference).mean(..))
        })
    }
}
