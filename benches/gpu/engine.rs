//! fusegraph as a library that `engines.py` loads, so that one timer in one process times every engine.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use fusegraph::{
    Attention, Device, Graph, Inputs, Layers, Node, Optimizer, Options, Outputs, Precision, Quantization,
    Session, Tensor, Tensors,
};
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// A compiled model, its inputs on the GPU, and the outputs of its last run.
pub struct Entrant {
    gpu: Device,
    session: Session,
    inputs: Vec<(String, Tensor)>,
    outputs: Option<Outputs>,
}

impl Entrant {
    /// `request` names a `precision`, whether to `tune`, any `bits` to quantise to, a file of `inputs`, and either an ONNX `model` or the
    /// `weights`, `blocks` and `heads` of a transformer to train. It may name a file to `save` the program in.
    fn open(request: &Value) -> Result<Self> {
        start_log();
        let missing = |key| format!("the request has no {key}");
        let text = |key| request[key].as_str().ok_or_else(|| missing(key));
        let count = |key| request[key].as_u64().map(|count| count as usize).ok_or_else(|| missing(key));
        let precisions = [Precision::F32, Precision::TF32, Precision::F16, Precision::BF16];
        let precision =
            precisions.into_iter().find(|precision| request["precision"] == precision.to_string());
        let options = Options::new().precision(precision.ok_or_else(|| missing("precision"))?);
        let bits = [(4, Quantization::Int4), (8, Quantization::Int8)]
            .into_iter()
            .filter(|it| request["bits"] == it.0);
        let options = bits.fold(options.tune(request["tune"] == true), |options, it| options.quantize(it.1));

        let (gpu, inputs) = (Device::cuda(0)?, Tensors::load(text("inputs")?)?);
        let weights = text("weights").ok().map(Tensors::load).transpose()?;
        let graph = match &weights {
            Some(weights) => training_step(&inputs, weights, count("blocks")?, count("heads")?)?,
            None => Graph::from_onnx(text("model")?)?,
        };
        let program = graph.compile(&gpu, options)?;
        text("save").ok().map(|path| program.save(path)).transpose()?;
        let mut session = program.session()?;
        for (name, weight) in weights.iter().flat_map(Tensors::iter) {
            session.set_state(name, weight)?;
        }
        let mut entrant = Self { gpu, session, inputs: Vec::new(), outputs: None };
        entrant.feed(&inputs)?;
        Ok(entrant)
    }

    fn feed(&mut self, inputs: &Tensors) -> Result<()> {
        let upload = |(name, tensor): (&str, &Tensor)| Ok((name.to_owned(), tensor.to_device(&self.gpu)?));
        self.inputs = inputs.iter().map(upload).collect::<Result<_>>()?;
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        // Dropped first, the last outputs give their memory to the next.
        self.outputs = None;
        let inputs: Inputs<'_> = self.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        self.outputs = Some(self.session.run(inputs)?);
        Ok(())
    }

    fn read(&self, target: &mut [f32]) -> Result<()> {
        let output = self.outputs.as_ref().ok_or("nothing has run")?.get("y")?;
        let output = output.to_device(&Device::cpu())?.cast(fusegraph::DType::F32)?;
        if output.elements() != target.len() {
            return Err(
                format!("the output is {output:?}, and {} elements were expected", target.len()).into()
            );
        }
        target.copy_from_slice(output.as_slice()?);
        Ok(())
    }
}

/// The twin of `Transformer` in `cases.py`, with its loss and AdamW.
fn training_step(inputs: &Tensors, weights: &Tensors, blocks: usize, heads: usize) -> Result<Graph> {
    let graph = Graph::new();
    let input = |name| inputs.get(name).map(|tensor| graph.input(name, tensor.dtype(), tensor.shape()));
    let mut layers = Layers::new(&graph, 0).training(true);
    let mut x = input("x0")?;
    let width = inputs.get("x0")?.shape()[2];
    for number in 0..blocks {
        x = block(&mut layers, &format!("blocks.{number}"), x, width, heads);
    }
    let classes = weights.get("head.bias")?.elements();
    let loss = layers.linear("head", x, classes).cross_entropy(input("x1")?);
    Optimizer::adamw(1e-3).minimize(loss, layers.parameters());
    graph.output("y", loss);
    Ok(graph)
}

fn block<'g>(layers: &mut Layers<'g>, prefix: &str, x: Node<'g>, width: usize, heads: usize) -> Node<'g> {
    let name = |layer| format!("{prefix}.{layer}");
    let normed = layers.layer_norm(&name("norm0"), x);
    let [query, key, value] = ["query", "key", "value"].map(|layer| {
        layers
            .linear(&name(layer), normed, width)
            .reshape((x.dim(0), x.dim(1), heads, width / heads))
            .transpose(1, 2)
    });
    let mixed = query.attention(key, value, Attention::new().causal(true)).transpose(1, 2).reshape(x.shape());
    let x = x + layers.linear(&name("mix"), mixed, width);
    let normed = layers.layer_norm(&name("norm1"), x);
    let wide = layers.linear(&name("widen"), normed, 4 * width).gelu();
    x + layers.linear(&name("narrow"), wide, width)
}

/// Sends the library's warnings to standard error, and the time of each tile that tuning tries.
fn start_log() {
    #[cfg(feature = "cli")]
    {
        use tracing::Level;
        use tracing_subscriber::{filter::Targets, fmt, prelude::*};

        let tuning = "fusegraph::backend::cuda::tuning";
        let filter = Targets::new().with_default(Level::WARN).with_target(tuning, Level::DEBUG);
        let log = fmt::layer().with_writer(std::io::stderr);
        // It fails only if it has been done before.
        let _ = tracing_subscriber::registry().with(log).with(filter).try_init();
    }
}

/// Keeps an error for [`race_error`].
fn noted<T>(result: Result<T>) -> Option<T> {
    result
        .map_err(|error| {
            LAST_ERROR.set(CString::new(error.to_string().replace('\0', " ")).unwrap_or_default())
        })
        .ok()
}

/// Why this thread's last call failed. The text lasts until another fails.
#[unsafe(no_mangle)]
pub extern "C" fn race_error() -> *const c_char {
    LAST_ERROR.with_borrow(|error| error.as_ptr())
}

/// Compiles what a JSON request asks for, or gives null. It lives as long as the process.
///
/// # Safety
/// `request` must be a string that ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn race_open(request: *const c_char) -> Option<Box<Entrant>> {
    // SAFETY: the caller's promise.
    let request = serde_json::from_slice(unsafe { CStr::from_ptr(request) }.to_bytes());
    noted(request.map_err(Into::into).and_then(|request| Entrant::open(&request))).map(Box::new)
}

/// Runs once, to the end.
#[unsafe(no_mangle)]
pub extern "C" fn race_run(entrant: &mut Entrant) -> bool {
    noted(entrant.run()).is_some()
}

/// Replaces the inputs with those of a file.
///
/// # Safety
/// `path` must be a string that ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn race_feed(entrant: &mut Entrant, path: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let path = unsafe { CStr::from_ptr(path) }.to_string_lossy();
    noted(Tensors::load(&*path).map_err(Into::into).and_then(|inputs| entrant.feed(&inputs))).is_some()
}

/// Whether no family of kernels has given way to a slower one.
#[unsafe(no_mangle)]
pub extern "C" fn race_self_check(entrant: &Entrant) -> bool {
    noted(entrant.gpu.self_check().map_err(Into::into)).is_some()
}

/// Copies out the last run's output.
///
/// # Safety
/// `target` must point to `count` floats that nothing else uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn race_read(entrant: &Entrant, target: *mut f32, count: usize) -> bool {
    // SAFETY: the caller's promise.
    noted(entrant.read(unsafe { std::slice::from_raw_parts_mut(target, count) })).is_some()
}
