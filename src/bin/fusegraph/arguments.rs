//! The command line. Clap turns these doc comments into the help text.

use std::ffi::OsStr;
use std::num::{NonZeroU64, NonZeroUsize};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser};
use fusegraph::{Device, ErrorKind, Options, Precision, Quantization};

const PRECISIONS: [(&str, Precision); 5] = [
    ("f32", Precision::F32),
    ("tf32", Precision::TF32),
    ("f16", Precision::F16),
    ("bf16", Precision::BF16),
    ("int8", Precision::INT8),
];

const EXIT_STATUS: &str = "Exit status: 0 done; 1 an error, a difference in `verify` or a failed check; 2 bad usage; \
    3 the model uses something unsupported.";

/// Runs ONNX models through fused kernels, on a CUDA GPU or on the CPU.
#[derive(Parser)]
#[command(name = "fusegraph", version, after_help = EXIT_STATUS)]
pub enum Command {
    /// Run a model once
    Run {
        #[command(flatten)]
        model: Model,
        /// Write the outputs to this .npz or .safetensors file, or the only one to an .npy file, in place of a summary of each
        #[arg(long, short, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(output))]
        output: Option<PathBuf>,
    },
    /// Time warm runs, from inputs on the host to outputs on the host
    Bench {
        #[command(flatten)]
        model: Model,
        /// How many runs to time
        #[arg(long, value_name = "N", default_value = "20")]
        runs: NonZeroUsize,
        /// Then time each kernel, and give the rate that it reached
        #[arg(long)]
        profile: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the kernels, the ops fused into each, and what they cost
    Explain {
        #[command(flatten)]
        model: Model,
        /// A CUDA architecture to explain for, such as sm_90; it needs NVRTC but no GPU
        #[arg(long, value_name = "ARCH")]
        target: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Write a web page that draws the kernels and shows their source; - is standard output
        #[arg(long, value_name = "FILE", conflicts_with = "json")]
        html: Option<PathBuf>,
    },
    /// Compare with the reference back end, and name the first kernel that differs
    Verify {
        #[command(flatten)]
        model: Model,
    },
    /// Save a program that runs on the CPU, and on the targets' GPUs with the driver alone
    Compile {
        #[command(flatten)]
        model: Model,
        /// CUDA architectures, such as sm_80,sm_90; they need NVRTC but no GPU
        #[arg(long, value_name = "ARCH", value_delimiter = ',')]
        target: Vec<String>,
        /// The .fgp file to write
        #[arg(long, short, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(saved))]
        output: PathBuf,
    },
    /// Write the kernels as CUDA, with a launcher in C and a self-test on any --input given
    Export {
        #[command(flatten)]
        model: Model,
        /// The CUDA architecture, such as sm_90; it needs NVRTC but no GPU
        #[arg(long, value_name = "ARCH")]
        target: String,
        /// What the names of symbols and files start with
        #[arg(long, value_name = "NAME", default_value = "model")]
        prefix: String,
        /// The folder to write
        #[arg(long, short, value_name = "DIR")]
        output: PathBuf,
        /// Replace an earlier export's files even if they have been edited, or are another prefix's
        #[arg(long)]
        force: bool,
    },
    /// List the devices that can run models
    Devices {
        /// Try each feature of each GPU on small problems, in a process of its own
        #[arg(long)]
        check: bool,
        /// The time limit for each feature
        #[arg(long, value_name = "N", default_value = "60", requires = "check")]
        seconds: NonZeroU64,
        /// Print a line of JSON for each feature
        #[arg(long, requires = "check")]
        json: bool,
        /// Try one feature in this process, as the children of --check do
        #[arg(long, hide = true, num_args = 2, value_names = ["DEVICE", "FEATURE"])]
        check_here: Vec<String>,
    },
}

/// A model, its inputs, and how to compile it.
#[derive(Args)]
pub struct Model {
    /// An ONNX file, or a saved program, whose name ends in .fgp
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// An .npz or .safetensors file of inputs by name, one input as NAME=FILE.npy, or the only input as FILE.npy; may be repeated
    #[arg(long = "input", short, value_name = "FILE")]
    #[arg(value_parser = PathBufValueParser::new().try_map(input))]
    pub inputs: Vec<InputFile>,
    /// Fix a named size, as in batch=8, or bound it, as in batch=1..64; may be repeated
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = dim)]
    pub dims: Vec<(String, Extent)>,
    /// Start an ONNX model at this value, which becomes an input; may be repeated
    #[arg(long, value_name = "VALUE")]
    pub start_at: Vec<String>,
    /// Load an ONNX model only as far as this value, which becomes an output; may be repeated
    #[arg(long, value_name = "VALUE")]
    pub end_at: Vec<String>,
    /// Freeze a saved program's states at the values in this .safetensors or .npz file, as a session saves it
    #[arg(long, value_name = "FILE")]
    pub state: Option<PathBuf>,
    /// auto, cpu, cuda, cuda:N or reference
    #[arg(long, default_value = "auto", value_parser = device)]
    pub device: DeviceChoice,
    /// What the f32 operands of matmul, conv and attention are rounded to [default: f32, or a saved program's]
    #[arg(long, value_parser = precision())]
    pub precision: Option<Precision>,
    /// Threads for the CPU [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Fail a run in which a loop has not ended after this many steps
    #[arg(long, value_name = "N")]
    max_loop_steps: Option<usize>,
    /// Store the weights of matmuls and embeddings in blocks of 8 or 4 bits; `verify` shows what that costs
    #[arg(long, value_name = "TYPE", value_parser = quantization())]
    quantize: Option<Quantization>,
    /// Make each primitive op a kernel of its own
    #[arg(long)]
    no_fuse: bool,
    /// Never use Winograd's algorithm for convs
    #[arg(long)]
    no_winograd: bool,
    /// Time the ways to run each kernel on the GPU, and cache the fastest; fix named sizes with --dim
    #[arg(long)]
    pub tune: bool,
}

impl Model {
    pub fn is_saved(&self) -> bool {
        has_extension(&self.path, &["fgp"])
    }

    pub fn is_cut(&self) -> bool {
        !self.start_at.is_empty() || !self.end_at.is_empty()
    }

    /// `options` with all that the command line sets.
    pub fn adjust(&self, mut options: Options) -> Options {
        for (name, extent) in &self.dims {
            if let Extent::Within(range) = extent {
                options = options.dim_range(name, range.clone());
            }
        }
        let options = self.precision.into_iter().fold(options, Options::precision);
        let options = self.quantize.into_iter().fold(options, Options::quantize);
        let options = self.max_loop_steps.into_iter().fold(options, Options::max_loop_steps);
        let options = if self.no_fuse { options.fuse(false) } else { options };
        let options = if self.no_winograd { options.winograd(false) } else { options };
        options.threads(self.threads.map_or(0, NonZeroUsize::get)).tune(self.tune)
    }
}

/// None for `auto`, as the best device depends on the model. One that is not there is an error, kept for later.
#[derive(Clone)]
pub struct DeviceChoice(pub Option<fusegraph::Result<Device>>);

/// What `--dim` says of a named size.
#[derive(Clone)]
pub enum Extent {
    Fixed(usize),
    Within(RangeInclusive<usize>),
}

#[derive(Clone)]
pub enum InputFile {
    One(String, PathBuf),
    /// The model's only input.
    Unnamed(PathBuf),
    Many(PathBuf),
}

impl InputFile {
    fn path(&self) -> &Path {
        let (Self::One(_, path) | Self::Unnamed(path) | Self::Many(path)) = self;
        path
    }
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

fn input(path: PathBuf) -> Result<InputFile, &'static str> {
    if has_extension(&path, &["npz", "safetensors", "json"]) {
        return Ok(InputFile::Many(path));
    }
    // Both a name and a path may hold `=`, so the first reading that gives a file wins.
    let named = splits(path.as_os_str()).map(|(name, file)| InputFile::One(name.into(), file.into()));
    let unnamed = has_extension(&path, &["npy"]).then(|| InputFile::Unnamed(path.clone()));
    let readings: Vec<InputFile> = named.chain(unnamed).collect();
    let reading = readings.iter().find(|reading| reading.path().exists()).or(readings.first());
    reading.cloned().ok_or("expected FILE.npz, FILE.safetensors, FILE.npy or NAME=FILE.npy")
}

/// Each way to read `text` as `NAME=FILE`. The file's name need not be Unicode.
fn splits(text: &OsStr) -> impl Iterator<Item = (&str, &OsStr)> {
    let bytes = text.as_encoded_bytes();
    (0..bytes.len()).filter(|&at| bytes[at] == b'=').filter_map(|at| {
        // SAFETY: an `OsStr`'s encoded bytes may be split right after valid UTF-8, which `=` is.
        let file = unsafe { OsStr::from_encoded_bytes_unchecked(&bytes[at + 1..]) };
        Some((str::from_utf8(&bytes[..at]).ok()?, file))
    })
}

fn output(path: PathBuf) -> Result<PathBuf, &'static str> {
    has_extension(&path, &["npz", "safetensors", "npy"])
        .then_some(path)
        .ok_or("expected FILE.npz, FILE.safetensors or FILE.npy")
}

fn saved(path: PathBuf) -> Result<PathBuf, &'static str> {
    has_extension(&path, &["fgp"]).then_some(path).ok_or("expected FILE.fgp")
}

fn dim(text: &str) -> Result<(String, Extent), &'static str> {
    let extent = |text: &str| match text.split_once("..") {
        Some((min, max)) => {
            Some(min.parse().ok()?..=max.parse().ok()?).filter(|range| !range.is_empty()).map(Extent::Within)
        }
        None => text.parse().ok().map(Extent::Fixed),
    };
    let pair = text.rsplit_once('=').and_then(|(name, size)| Some((name.into(), extent(size)?)));
    pair.ok_or("expected a name and a whole number, such as batch=8, or a range, such as batch=1..64")
}

/// A misspelt device is bad usage.
fn device(text: &str) -> fusegraph::Result<DeviceChoice> {
    match (text != "auto").then(|| text.parse::<Device>()) {
        Some(Err(error)) if error.kind() == ErrorKind::Input => Err(error),
        device => Ok(DeviceChoice(device)),
    }
}

fn precision() -> impl TypedValueParser<Value = Precision> {
    PossibleValuesParser::new(PRECISIONS.map(|(name, _)| name)).map(|name| {
        PRECISIONS.iter().find(|(known, _)| *known == name).map_or(Precision::F32, |found| found.1)
    })
}

fn quantization() -> impl TypedValueParser<Value = Quantization> {
    PossibleValuesParser::new(["int8", "int4"])
        .map(|name| if name == "int8" { Quantization::Int8 } else { Quantization::Int4 })
}
