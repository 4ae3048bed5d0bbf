//! What a model's file says about it.

use std::collections::BTreeMap;

/// Descriptions that do not affect a model's results. What a file leaves out is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// The name of its graph.
    pub name: String,
    /// The program that wrote it.
    pub producer: String,
    /// Its owner, as a reversed domain name.
    pub domain: String,
    /// Its own version.
    pub version: i64,
    /// What it is.
    pub description: String,
    /// What its graph is.
    pub graph_description: String,
    /// Anything else, such as labels.
    pub properties: BTreeMap<String, String>,
}
