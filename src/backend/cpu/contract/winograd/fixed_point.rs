//! Tells whole and fixed-point numbers from other floats.

/// The most bits of a fixed-point number.
const MAX_BITS: i32 = 16;

/// Whether `values` are whole numbers of at most 16 bits, times one power of two.
///
/// Sums of their products with other such numbers are exact in `f32`, in any order. Programs that simulate
/// quantisation rely on that, and Winograd's transforms would round them.
pub(super) fn is_fixed_point(values: impl IntoIterator<Item = f32>) -> bool {
    let (mut highest, mut lowest) = (i32::MIN, i32::MAX);
    values.into_iter().filter(|&value| value != 0.0).all(|value| {
        // Every `f32` is a normal `f64`, whose mantissa has a leading 1.
        let bits = f64::from(value.abs()).to_bits();
        let (exponent, mantissa) = ((bits >> 52) as i32, bits | 1 << 52);
        highest = highest.max(exponent);
        lowest = lowest.min(exponent - 52 + mantissa.trailing_zeros() as i32);
        highest - lowest < MAX_BITS
    })
}

#[cfg(test)]
mod tests {
    use super::is_fixed_point;

    #[test]
    fn whole_numbers_at_any_power_of_two_are_fixed_point() {
        for scale in [1.0, 0.125, 2_f32.powi(-130), 2_f32.powi(90)] {
            assert!(is_fixed_point([0.0, -32_768.0, 32_767.0, 1.0].map(|value| value * scale)));
            assert!(!is_fixed_point([65_536.0, 1.0].map(|value| value * scale)));
        }
        assert!(!is_fixed_point([0.1]));
    }
}
