//! Fusion: the graph's nodes are gathered into groups, and each group is lowered to a kernel.

mod work;

pub(crate) use work::{Argument, Buffer, Cursor, Home, Launch, Loop, Motion, Notes, Work};
