//! The graph that users build: primitive ops with their shapes, and the ops made of them.
//!
//! Every public op is `#[track_caller]` and does its work inside [`Graph::op`], which records the
//! first error with the user's line and attributes all the nodes made meanwhile to that op.

pub(crate) mod arithmetic;
mod assemble;
mod bare;
mod broadcast;
mod builder;
mod cache;
mod collective;
mod compose;
mod composite;
mod control;
mod custom;
mod dag;
mod elementwise;
mod gradient;
mod host;
mod indexing;
mod limits;
mod linear;
mod node;
mod op;
mod reduce;
mod region;
mod rules;
mod sample;
mod scan;
mod sealed;
mod state;
mod train;
mod views;

pub(crate) use crate::error::Place;
pub(crate) use assemble::Assembler;
pub(crate) use broadcast::Fallback;
pub use builder::Graph;
pub(crate) use builder::with_origins;
pub use cache::KvCache;
pub(crate) use composite::{Activation, Border, Cell, Filter, PoolAxis, last_axes, mantissa_bits, mix};
pub use composite::{Attention, Interpolation, Padding, Pool, Recurrent, Sampling};
pub(crate) use control::{Branch, Step};
pub use custom::CustomOp;
pub use dag::Port;
pub(crate) use dag::{Dag, Guard, NodeData, NodeId, Origin, Origins, State};
pub(crate) use host::{Extern, Host, HostKind};
pub(crate) use limits::{MAX_RANK, is_countable};
pub use linear::{Conv, PerAxis};
pub use node::{Axes, Node, Operand};
pub(crate) use op::{AxisList, Constant, Convolution, Map, Op, ScanId, Sliding, View};
pub(crate) use region::{MAX_DEPTH, Region};
pub(crate) use sample::samples;
pub use scan::{Nodes, Scan};
pub(crate) use sealed::Sealed;
pub use train::{Layers, Optimizer, Weight};
pub(crate) use train::{Spread, is_optimizers};
pub(crate) use views::positive;
