//! A lazy computation-graph engine.
