//! A launch plan as a file holds it. These types are the format's own, so their keys do not follow the runtime's
//! names. Each mirrors one of the runtime's: a change there stops the build, and is answered here.

use serde::{Deserialize, Serialize};

use super::schema::{Expr, Formula};
use crate::backend::cuda::plan as cuda;
use crate::backend::formula;
use crate::backend::plan as run;
use crate::tensor::{DType, dtype_name};
use crate::{fuse, schedule};

/// A type of the format that stands for the runtime's `T`.
pub(super) trait Mirror<T> {
    fn save(value: &T) -> Self;
    fn load(&self) -> T;
}

impl<T, M: Mirror<T>> Mirror<Vec<T>> for Vec<M> {
    fn save(values: &Vec<T>) -> Self {
        values.iter().map(M::save).collect()
    }

    fn load(&self) -> Vec<T> {
        self.iter().map(M::load).collect()
    }
}

impl<T, M: Mirror<T>> Mirror<Option<T>> for Option<M> {
    fn save(value: &Option<T>) -> Self {
        value.as_ref().map(M::save)
    }

    fn load(&self) -> Option<T> {
        self.as_ref().map(M::load)
    }
}

/// Declares mirrors. A struct lists each key, with the runtime's field and the key's type.
macro_rules! mirrors {
    (same $($type:ty),*) => {$(
        impl Mirror<$type> for $type {
            fn save(value: &Self) -> Self { value.clone() }
            fn load(&self) -> Self { self.clone() }
        }
    )*};
    ($(struct $name:ident = $runtime:path { $($(#[$rule:meta])* $key:ident = $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Serialize, Deserialize)]
        struct $name { $($(#[$rule])* $key: $type),* }

        impl Mirror<$runtime> for $name {
            fn save(value: &$runtime) -> Self { Self { $($key: Mirror::save(&value.$field)),* } }
            fn load(&self) -> $runtime { $runtime { $($field: self.$key.load()),* } }
        }
    )*};
    ($(enum $name:ident = $runtime:ty { $($kind:ident $(($($part:ident: $type:ty),*))?),* $(,)? })*) => {$(
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        enum $name { $($kind $(($($type),*))?),* }

        impl Mirror<$runtime> for $name {
            fn save(value: &$runtime) -> Self {
                type Runtime = $runtime;
                match value { $(Runtime::$kind $(($($part),*))? => Self::$kind $(($(Mirror::save($part)),*))?),* }
            }
            fn load(&self) -> $runtime {
                type Runtime = $runtime;
                match self { $(Self::$kind $(($($part),*))? => Runtime::$kind $(($($part.load()),*))?),* }
            }
        }
    )*};
}

mirrors!(same bool, u32, usize, i64, String, DType, Expr, [Expr; 2], [u32; 2], [i32; 3]);

mirrors! {
    enum Place = run::Base<Expr> { Input(n: usize), Output(n: usize), Weight(n: usize), Workspace(offset: Expr) }
    enum Step = schedule::Step { Launch(n: usize), Loop(n: usize, body: Vec<Step>) }
    enum Motion = fuse::Motion { Advance, Current, Next }
    enum Argument = cuda::Argument { Pointer(n: usize), Int32(n: Expr), Int64(n: Expr), FailureFlag, Scratch }
}

mirrors! {
    struct Buffer = run::Buffer { place = base: Place, #[serde(with = "dtype_name")] dtype = dtype: DType, bytes = bytes: Expr }
    struct Pointer = run::Pointer { buffer = buffer: usize, written = written: bool, cursors = cursors: Vec<Cursor> }
    struct Cursor = run::Cursor { scope = scope: usize, motion = motion: Motion, stride = stride: Expr }
    struct Task = schedule::Task { step = step: Step, stream = stream: usize, waits = waits: Vec<usize> }
    struct Weight = cuda::Weight { tensor = tensor: usize, packing = packing: Option<Packing> }
    struct Packing = cuda::Packing {
        #[serde(with = "dtype_name")] dtype = dtype: DType,
        elements = elements: usize, offset = offset: i64, axes = axes: Vec<PackedAxis>,
    }
    struct PackedAxis = cuda::PackedAxis {
        extent = extent: i64, source_stride = source_stride: i64, target_stride = target_stride: i64,
    }
    struct Function = cuda::Function {
        name = name: String, threads = threads: u32, shared_bytes = shared_bytes: u32,
        residents = blocks_per_sm: Option<u32>, #[serde(default)] overlaps = pdl: bool,
    }
    struct Variant = cuda::Variant { limits = limits: Vec<Limit>, scratch_bytes = scratch_bytes: Expr, calls = calls: Vec<Call> }
    struct Limit = formula::Limit { value = value: Expr, most = max: i64 }
    struct Call = cuda::Call {
        function = function: usize, blocks = blocks: Expr, arguments = arguments: Vec<Argument>,
        #[serde(default)] maps = maps: Vec<TensorMap>,
    }
    struct TensorMap = cuda::TensorMap {
        pointer = pointer: usize, offset = offset: Expr, axes = axes: Vec<[Expr; 2]>,
        sides = box_dims: [u32; 2], windows = windows: Vec<[i32; 3]>,
    }
    struct Lookup = cuda::Lookup { origin = origin: Option<String>, size = size: Expr, offset = offset: Expr }
}

#[derive(Serialize, Deserialize)]
struct Launch {
    pointers: Vec<Pointer>,
    variants: Vec<Variant>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    formulas: Vec<Formula>,
    buffers: Vec<Buffer>,
    weights: Vec<Weight>,
    workspace_bytes: Expr,
    in_place: Vec<usize>,
    #[serde(default)]
    guarded: Vec<usize>,
    functions: Vec<Function>,
    launches: Vec<Launch>,
    loops: Vec<Expr>,
    streams: usize,
    tasks: Vec<Task>,
    #[serde(default)]
    lookups: Vec<Lookup>,
}

impl Mirror<cuda::LaunchPlan> for Plan {
    fn save(cuda::LaunchPlan { run, weights, functions, variants, lookups }: &cuda::LaunchPlan) -> Self {
        let launch = |(launch, variants): (&run::Launch, _)| Launch {
            pointers: Mirror::save(&launch.pointers),
            variants: Mirror::save(variants),
        };
        Self {
            formulas: run.formulas.clone(),
            buffers: Mirror::save(&run.buffers),
            weights: Mirror::save(weights),
            workspace_bytes: run.workspace_bytes,
            in_place: run.in_place.clone(),
            guarded: run.guarded.clone(),
            functions: Mirror::save(functions),
            launches: run.launches.iter().zip(variants).map(launch).collect(),
            loops: run.loops.clone(),
            streams: run.streams,
            tasks: Mirror::save(&run.tasks),
            lookups: Mirror::save(lookups),
        }
    }

    fn load(&self) -> cuda::LaunchPlan {
        let variants: Vec<Vec<cuda::Variant>> =
            self.launches.iter().map(|launch| launch.variants.load()).collect();
        let launch = |(launch, variants): (&Launch, &Vec<cuda::Variant>)| run::Launch {
            pointers: launch.pointers.load(),
            params: variants.iter().flat_map(cuda::Variant::sizes).collect(),
        };
        let run = run::RunPlan {
            formulas: self.formulas.clone(),
            buffers: self.buffers.load(),
            workspace_bytes: self.workspace_bytes,
            in_place: self.in_place.clone(),
            guarded: self.guarded.clone(),
            launches: self.launches.iter().zip(&variants).map(launch).collect(),
            loops: self.loops.clone(),
            streams: self.streams,
            tasks: self.tasks.load(),
        };
        let (weights, functions, lookups) = (self.weights.load(), self.functions.load(), self.lookups.load());
        cuda::LaunchPlan { run, weights, functions, variants, lookups }
    }
}
