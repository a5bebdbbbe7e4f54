//! Element types by their names, for `#[serde(with)]`.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

use super::DType;

pub(crate) fn serialize<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(dtype)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
    use DType::*;
    let name = String::deserialize(deserializer)?;
    let all = [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64];
    let found = all.into_iter().find(|dtype| dtype.to_string() == name);
    found.ok_or_else(|| D::Error::custom(format_args!("unknown element type {name:?}")))
}
