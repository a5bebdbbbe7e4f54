//! Activation functions, and softmax.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::graph::{Axes, Node, Operand};

impl<'g> Node<'g> {
    /// `x` where it is positive, and `slope * x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(self, slope: impl Operand<'g>) -> Self {
        self.graph.op("leaky_relu", || Ok(self.less(0).select(self * slope, self)))
    }

    /// `x * sigmoid(x)`, also called SiLU.
    #[track_caller]
    pub fn swish(self) -> Self {
        self.graph.op("swish", || Ok(self * self.sigmoid()))
    }

    /// `x` times the standard normal distribution function of `x`.
    #[track_caller]
    pub fn gelu(self) -> Self {
        self.graph.op("gelu", || {
            let x = self.widened()?;
            Ok((x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0)).cast(self.dtype()))
        })
    }

    /// The approximation of [`gelu`](Self::gelu) by `tanh` that GPT-2 uses.
    #[track_caller]
    pub fn gelu_tanh(self) -> Self {
        self.graph.op("gelu_tanh", || {
            let (x, root_two_over_pi) = (self.widened()?, FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            let inner = x * (x * x * (0.044715 * root_two_over_pi) + root_two_over_pi);
            Ok((x * 0.5 * (inner.tanh() + 1.0)).cast(self.dtype()))
        })
    }

    /// `log(1 + e^x)`, which does not overflow for a large `x`.
    #[track_caller]
    pub fn softplus(self) -> Self {
        // With `-abs` in place of the minimum, the slope at 0 would be 0 and not a half.
        self.graph.op("softplus", || Ok(self.relu() + (-self).minimum(self).exp().log1p()))
    }

    /// `e^x` over its sum along `axes`. A row in which all is -∞ gives NaN.
    #[track_caller]
    pub fn softmax(self, axes: impl Axes) -> Self {
        self.graph.op("softmax", || {
            let axes = &axes.list(self.rank())[..];
            let exponentials = (self - self.max_keepdims(axes).detach()).exp();
            Ok(exponentials / exponentials.sum_keepdims(axes))
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), which stays finite where that rounds to 0.
    #[track_caller]
    pub fn log_softmax(self, axes: impl Axes) -> Self {
        self.graph.op("log_softmax", || {
            let (x, axes) = (self.widened()?, &axes.list(self.rank())[..]);
            let shifted = x - x.max_keepdims(axes).detach();
            // The maximum's 1 is kept apart, or it would swallow the others' share where that is tiny.
            let (exponentials, is_below) = (shifted.exp(), shifted.less(0));
            let [below, maxima] = [is_below.select(exponentials, 0), is_below.select(0, exponentials)]
                .map(|terms| terms.sum_keepdims(axes));
            Ok((shifted - (maxima - 1 + below).log1p()).cast(self.dtype()))
        })
    }
}
