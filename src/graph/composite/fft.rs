//! The fast Fourier transform: mixed-radix Cooley-Tukey with a small matmul for each stage, and Bluestein's
//! algorithm for lengths that have a large prime factor or are named.

use std::f64::consts::TAU;

use crate::Precision;
use crate::error::{Result, bail};
use crate::graph::Node;
use crate::tensor::{DType, Dim};

/// The longest transform that is one matmul.
const MAX_RADIX: i64 = 64;
/// A named length is padded to a multiple of this number's square. The quotient is the last radix, however large.
const NAMED_RADIX: i64 = 16;

impl Node<'_> {
    /// The discrete Fourier transform along the last axis, of any length.
    ///
    /// Complex values are planar: `[.., 2, length]` has the real parts and then the imaginary ones. A real signal is
    /// `[.., 1, length]`. The result is always complex.
    ///
    /// ```
    /// # use fusegraph::{Graph, ndarray::array};
    /// let graph = Graph::new();
    /// graph.output("spectrum", graph.constant(array![[3.0_f32, 1.0]]).fft().round());
    /// assert_eq!(graph.run(())?.get("spectrum")?.to_vec::<f32>()?, [4.0, 2.0, 0.0, 0.0]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn fft(self) -> Self {
        self.graph.op("fft", || Ok(self.fourier(false)?.cast(self.dtype())))
    }

    /// The inverse of [`fft`](Self::fft).
    #[track_caller]
    pub fn ifft(self) -> Self {
        self.graph.op("ifft", || Ok((self.fourier(true)? / self.dim(-1)).cast(self.dtype())))
    }

    /// A transform that is not divided by its length, in `F32` at least.
    fn fourier(self, inverse: bool) -> Result<Self> {
        let (shape, length, sign) = (self.shape(), self.dim(-1), if inverse { 1.0 } else { -1.0 });
        self.graph
            .require(Dim::ONE, length, || format!("a Fourier transform cannot have {length} points"))?;
        let parts = shape.len().checked_sub(2).filter(|&parts| matches!(shape[parts].known(), Some(1 | 2)));
        let Some(parts) = parts else {
            bail!(
                Graph,
                "{self:?} must be [.., 1, length] if it is real, or [.., 2, length] if it is complex"
            )
        };
        let signals =
            self.widened()?.reshape((shape[..parts].iter().copied().product::<Dim>(), shape[parts], length));
        let spectra = match length.known().and_then(radices) {
            Some(radices) => cooley_tukey(signals, &radices, sign),
            None => bluestein(signals, sign),
        };
        // Narrower operands would drown the weak frequencies in the rounding errors of the strong ones.
        Ok(spectra.hold(Precision::F32).reshape(shape.with(parts, 2)))
    }
}

/// Small factors whose product is `length`, if it has such.
fn radices(length: i64) -> Option<Vec<Dim>> {
    if length <= MAX_RADIX {
        return Some(vec![length.into()]);
    }
    let first =
        (2..=MAX_RADIX).filter(|radix| length % radix == 0).min_by_key(|radix| radix + length / radix)?;
    Some([vec![first.into()], radices(length / first)?].concat())
}

/// A transform of length 6 with the radices 2 and 3 views its input as 2 rows of 3. It transforms each column,
/// multiplies by the twiddle factors, and transforms each row. Then the columns in turn are the result.
fn cooley_tukey<'g>(x: Node<'g>, radices: &[Dim], sign: f64) -> Node<'g> {
    let (&[rows, ref others @ ..], false) = (radices, radices.len() == 1) else { return dense(x, sign) };
    let (batch, length, columns) = (x.dim(0), x.dim(2), others.iter().copied().product::<Dim>());
    let by_column = dense(x.reshape((batch, x.dim(1), rows, columns)).permute([0, 3, 1, 2]), sign);
    let powers = x.graph.iota(columns).trailed(1) * x.graph.iota(rows);
    let twiddled = multiply(by_column, roots_of_unity(powers, length, sign, x.dtype()));
    let by_row =
        cooley_tukey(twiddled.permute([0, 3, 2, 1]).reshape((batch * rows, 2, columns)), others, sign);
    by_row.reshape((batch, rows, 2, columns)).permute([0, 2, 3, 1]).reshape((batch, 2, length))
}

/// The transform as one real matmul.
fn dense(x: Node<'_>, sign: f64) -> Node<'_> {
    let (graph, parts, length) = (x.graph, x.dim(-2), x.dim(-1));
    let roots = roots_of_unity(graph.iota(length).trailed(1) * graph.iota(length), length, sign, x.dtype());
    let matrix = if parts == Dim::ONE { roots } else { graph.concat(0, [roots, times_i(roots)]) };
    x.flatten(-2).matmul(matrix.flatten(1)).reshape(x.shape().with(x.rank().saturating_sub(2), 2))
}

/// As `jk = (j² + k² - (k - j)²) / 2`, a transform is a convolution with a chirp between two products with one.
/// The convolution is done by transforms of a longer length, which can be chosen to have small factors.
fn bluestein(x: Node<'_>, sign: f64) -> Node<'_> {
    let (graph, length) = (x.graph, x.dim(-1));
    let power_of_two =
        |length: i64| 1_i64.checked_shl(length.ilog2() + 1)?.checked_mul(2).filter(|&it| it > 0);
    let radices =
        length.known().and_then(power_of_two).and_then(radices).unwrap_or_else(|| {
            vec![NAMED_RADIX.into(), NAMED_RADIX.into(), length * 2 / NAMED_RADIX.pow(2) + 1]
        });
    let padded: Dim = radices.iter().copied().product();
    let distances = graph.iota(padded).minimum(graph.constant(padded) - graph.iota(padded));
    let filter = roots_of_unity(distances * distances, length * 2, -sign, x.dtype()).unsqueeze(0);
    let chirp = roots_of_unity(graph.iota(length) * graph.iota(length), length * 2, sign, x.dtype());
    let signal = multiply(x, chirp).pad(-1, 0, padded - length, 0);
    let [signal, filter] = [signal, filter].map(|node| cooley_tukey(node, &radices, -1.0));
    let convolved = cooley_tukey(multiply(signal, filter / padded), &radices, 1.0);
    multiply(convolved.slice(-1, ..length), chirp)
}

/// `exp(sign 2πi powers / order)`. The integer `powers` are reduced first, so the angles are accurate.
fn roots_of_unity(powers: Node<'_>, order: Dim, sign: f64, dtype: DType) -> Node<'_> {
    let angles = (powers % order).cast(DType::F64) * (sign * TAU) / order;
    powers.graph.stack(-2, [angles.cos(), angles.sin()].map(|part| part.cast(dtype)))
}

fn times_i(z: Node<'_>) -> Node<'_> {
    z.graph.concat(-2, [-z.slice(-2, 1..), z.slice(-2, ..1)])
}

/// The product of a real or complex `x` and a complex `factor`.
fn multiply<'g>(x: Node<'g>, factor: Node<'g>) -> Node<'g> {
    match x.dim(-2) == Dim::ONE {
        true => x * factor,
        false => x.slice(-2, ..1) * factor + x.slice(-2, 1..) * times_i(factor),
    }
}
