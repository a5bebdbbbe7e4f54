//! NVRTC's maths library and conversions, against the host's.

use half::{bf16, f16};

use crate::gpu::Gpu;

/// Special values, then magnitudes from tiny to huge, then ordinary ones.
fn samples() -> Vec<f64> {
    let special = [0.0, 1.0, 0.5, 2.5, 3.0, 1e-40, 65520.0, 1e30, 1e300, f64::INFINITY, f64::NAN];
    let spread = (0..53).map(|step| 1.618f64.powi(3 * step - 80));
    let ordinary = (1..=64).map(|step| f64::from(step * step) * 0.0031);
    special.into_iter().chain(spread).chain(ordinary).flat_map(|value| [value, -value]).collect()
}

/// Pairs of samples, as the arguments `a` and `b`.
fn pairs() -> Vec<[f64; 2]> {
    let samples = samples();
    (0..1024).map(|index| [samples[index % 256], samples[(index * 37 + index / 256 * 5) % 256]]).collect()
}

/// Evaluates expressions of `a` and `b`, which have the C type `float`, over pairs of arguments.
fn evaluate(arch: &'static str, float: &str, expressions: &[String], pairs: &[[f64; 2]]) -> Vec<Vec<f64>> {
    let kernel = |(index, expression)| {
        format!(
            "extern \"C\" __global__ void test{index}(double* x) {{
                 x += 2 * (blockIdx.x * 128 + threadIdx.x);
                 {float} a = x[0], b = x[1];
                 x[0] = {expression};
             }}\n"
        )
    };
    let gpu = Gpu::new(arch);
    let module = gpu.module(&expressions.iter().enumerate().map(kernel).collect::<String>());
    let run = |index| {
        let kernel = module.load_function(&format!("test{index}")).unwrap();
        let results = gpu.run(&kernel, [pairs.len() as u32 / 128, 128], pairs.as_flattened()).unwrap();
        results.into_iter().step_by(2).collect()
    };
    (0..expressions.len()).map(run).collect()
}

type Reference = fn(f64, f64) -> f64;

macro_rules! unary {
    ($($name:ident $ulps:literal),*) => {
        [$((concat!(stringify!($name), "(a)"), $ulps, (|a, _| libm::$name(a)) as Reference)),*]
    };
}

#[test]
fn the_maths_library_is_within_its_documented_error() {
    // The bounds are the larger of CUDA's for the two precisions, in units of the last place, plus
    // one for the host's own error.
    let unary = unary!(
        sin 3, cos 3, tan 5, asin 3, acos 3, atan 3, sinh 4, cosh 3, tanh 3, asinh 4, atanh 4, exp 3,
        exp2 3, exp10 3, expm1 2, log 2, log2 2, log10 3, log1p 2, erf 3, erfc 6, cbrt 2, tgamma 11, sqrt 0,
        round 0, rint 0, trunc 0, floor 0, ceil 0, fabs 0
    );
    let others: [(&str, u32, Reference); _] = [
        // The host's gives a number for some arguments outside the domain.
        ("acosh(a)", 5, |a, _| if a < 1.0 { f64::NAN } else { libm::acosh(a) }),
        ("pow(a, b)", 5, libm::pow),
        ("atan2(a, b)", 4, libm::atan2),
        ("hypot(a, b)", 4, libm::hypot),
        ("rsqrt(a)", 3, |a, _| a.sqrt().recip()),
        ("fmod(a, b)", 0, libm::fmod),
        ("remainder(a, b)", 0, libm::remainder),
        ("copysign(a, b == b ? b : 1)", 0, |a, b| a.copysign(if b.is_nan() { 1.0 } else { b })),
        ("fmin(a, b)", 0, f64::min),
        ("fmax(a, b)", 0, f64::max),
        ("a / b", 0, |a, b| a / b),
    ];
    let functions: Vec<_> = unary.into_iter().chain(others).collect();
    let expressions: Vec<_> = functions.iter().map(|function| function.0.to_owned()).collect();
    let single: fn(f64) -> f64 = |value| (value as f32).into();
    let precisions =
        [("float", single, f32::EPSILON.into(), 1.5e-45), ("double", |value| value, f64::EPSILON, 5e-324)];
    // NVRTC has one code generator for the targets before sm_100 and another for the rest.
    for arch in ["sm_75", "sm_120"] {
        for (float, narrow, epsilon, smallest) in precisions {
            let pairs: Vec<_> = pairs().iter().map(|pair| pair.map(narrow)).collect();
            for (&(name, ulps, reference), results) in
                functions.iter().zip(evaluate(arch, float, &expressions, &pairs))
            {
                for (&[a, b], actual) in pairs.iter().zip(results) {
                    let expected = narrow(reference(a, b));
                    let bound = f64::from(ulps) * (expected.abs() * epsilon).max(smallest);
                    let is_close = expected.is_finite() && (actual - expected).abs() <= bound;
                    let agrees = is_close || actual == expected || actual.is_nan() && expected.is_nan();
                    assert!(agrees, "{arch} {float} {name} of {a:e}, {b:e} is {actual:e}, not {expected:e}");
                }
            }
        }
    }
}

#[track_caller]
fn assert_exact(float: &str, pairs: &[[f64; 2]], cases: &[(String, Reference)]) {
    let expressions: Vec<_> = cases.iter().map(|case| case.0.clone()).collect();
    for ((name, reference), results) in cases.iter().zip(evaluate("sm_80", float, &expressions, pairs)) {
        for (&[a, b], actual) in pairs.iter().zip(results) {
            let expected = reference(a, b);
            let agrees = actual == expected || actual.is_nan() && expected.is_nan();
            assert!(agrees, "{name} of {a:e}, {b:e} is {actual:e}, not {expected:e}");
        }
    }
}

fn single_below(exact: f64) -> f64 {
    let nearest = exact as f32;
    if f64::from(nearest) > exact { nearest.next_down() } else { nearest }.into()
}

#[test]
fn conversions_round_as_asked() {
    let through = |narrow: &str, widen: &str| {
        format!(
            r#"[](float v) {{ short h; asm("{narrow} %0, %1;" : "=h"(h) : "f"(v));
                asm("{widen}" : "=f"(v) : "h"(h)); return v; }}(a)"#
        )
    };
    let cases: [(String, Reference); _] = [
        (through("cvt.rn.f16.f32", "cvt.f32.f16 %0, %1;"), |a, _| f16::from_f32(a as f32).into()),
        (through("cvt.rn.bf16.f32", "mov.b32 %0, {0, %1};"), |a, _| bf16::from_f32(a as f32).into()),
        (through("cvt.rz.bf16.f32", "mov.b32 %0, {0, %1};"), |a, _| f32::from_bits((a as f32).to_bits() & !0xffff).into()),
        (r#"[](float v) { int t; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(t) : "f"(v)); return __int_as_float(t); }(a)"#.into(), |a, _| {
            f32::from_bits(((a as f32).to_bits() + 0x1000) & !0x1fff).into()
        }),
        ("__double2float_rd(a)".into(), |a, _| single_below(a)),
        ("__double2float_ru(a)".into(), |a, _| -single_below(-a)),
        ("__double2float_rz(a)".into(), |a, _| single_below(a.abs()).copysign(a)),
        ("__fmul_rd(a, b)".into(), |a, b| single_below(f64::from(a as f32) * f64::from(b as f32))),
        ("__fdiv_ru(a, b)".into(), |a, b| -single_below(-f64::from(a as f32) / f64::from(b as f32))),
        ("__dadd_ru(1, fmin(fabs(a), 1e-20))".into(), |a, _| if a == 0.0 { 1.0 } else { 1f64.next_up() }),
        ("__float2int_rz(a)".into(), |a, _| (a as f32 as i32).into()),
        ("__float2int_rn(a)".into(), |a, _| ((a as f32).round_ties_even() as i32).into()),
        ("__float2uint_ru(a)".into(), |a, _| ((a as f32).ceil() as u32).into()),
        ("__ll2float_rn(__double2ll_rd(a))".into(), |a, _| if a.is_nan() { i64::MIN as f64 } else { (a.floor() as i64 as f32).into() }),
        ("__int2float_rd(__float2int_rz(a))".into(), |a, _| single_below((a as f32 as i32).into())),
        ("__saturatef(a)".into(), |a, _| if a.is_nan() { 0.0 } else { (a as f32).clamp(0.0, 1.0).into() }),
    ];
    let ties = (0..128)
        .map(|step| [2048.0 + f64::from(step), f64::from(step) * 2f64.powi(-26)])
        .flat_map(|[a, b]| [[a, b], [b, a]]);
    assert_exact("double", &pairs().into_iter().chain(ties).collect::<Vec<_>>(), &cases);
}
