//! Runs the program that `build.rs` compiled. It reads no file.

use fusegraph::ndarray::array;
use fusegraph::{ProgramFile, include_program};

static SMOOTH: &[u8] = include_program!(concat!(env!("OUT_DIR"), "/smooth.fgp"));

fn main() -> fusegraph::Result<()> {
    let file = ProgramFile::from_bytes(SMOOTH)?;
    let program = file.load(&file.best_device(), file.options())?;
    let outputs = program.run([("signal", &array![0.0_f32, 4.0, 8.0, 4.0, 0.0, 0.0])])?;
    let smoothed = outputs.get("smoothed")?.to_vec::<f32>()?;
    println!("{smoothed:?} on {}", program.device());
    assert_eq!(smoothed, [4.0, 4.0, 3.0]);
    Ok(())
}
