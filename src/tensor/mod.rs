//! Data: element types, sizes, shapes and tensors.

mod data;
mod dim;
pub(crate) mod dtype_name;
mod element;
mod files;
mod shape;
mod shape_env;

pub use data::Tensor;
pub(crate) use data::{DataIdentity, Location, byte_count};
pub use dim::Dim;
pub(crate) use dim::DimForm;
pub use element::Element;
pub(crate) use element::{Number, Sealed, with_element};
pub use files::Tensors;
pub use fusegraph_codegen::DType;
pub use shape::Shape;
pub(crate) use shape::Sizes;
pub(crate) use shape_env::ShapeEnv;
