//! Looks over a model before it is read: for operators with no rule, and for functions that expand
//! too far.

use ahash::AHashMap;
use stepwell_components::{Result, ensure};

use super::reader::name_of;
use super::{OnnxReader, canonical, proto};
use crate::unknown::UnknownOperators;

/// How deep subgraphs and calls of functions may nest, together.
const MOST_DEPTH: usize = 48;

/// How many nodes the calls of a model's functions may expand to.
const MOST_EXPANDED: usize = 1 << 20;

/// A function's domain, name and overload.
type Key<'m> = [&'m str; 3];

/// A model's own functions.
pub(super) struct Functions<'m>(AHashMap<Key<'m>, &'m proto::Function>);

fn key(node: &proto::Node) -> Key<'_> {
    [canonical(&node.domain), &node.operator, &node.overload]
}

impl<'m> Functions<'m> {
    pub fn of(model: &'m proto::Model) -> Self {
        let entry =
            |own: &'m proto::Function| ([canonical(&own.domain), &own.name, &own.overload], own);
        Self(model.functions.iter().map(entry).collect())
    }

    /// The function that `node` calls.
    pub fn called_by(&self, node: &'m proto::Node) -> Option<&'m proto::Function> {
        self.0.get(&key(node)).copied()
    }
}

/// What a list of nodes comes to with its calls expanded.
#[derive(Clone, Copy, Default)]
struct Extent {
    nodes: usize,
    /// Those of them that come from calls.
    expanded: usize,
    depth: usize,
}

struct Survey<'a, 'm> {
    rules: &'a OnnxReader,
    functions: &'a Functions<'m>,
    measured: AHashMap<Key<'m>, Extent>,
    unknown: UnknownOperators<'m>,
}

/// Refuses a model that cannot be read. One error lists every operator that has no rule.
pub(super) fn check<'m>(
    rules: &OnnxReader,
    functions: &Functions<'m>,
    graph: &'m proto::Graph,
) -> Result {
    let mut survey = Survey {
        rules,
        functions,
        measured: AHashMap::new(),
        unknown: UnknownOperators::default(),
    };
    let fits = survey.measure(&graph.nodes, 0)?.expanded <= MOST_EXPANDED;
    ensure!(fits, Unsupported, "its functions expand to over {MOST_EXPANDED} nodes");
    survey.unknown.refuse("operators")
}

fn check_depth(depth: usize) -> Result {
    ensure!(
        depth <= MOST_DEPTH,
        Unsupported,
        "its functions and subgraphs nest over {MOST_DEPTH} deep, or recur"
    );
    Ok(())
}

impl<'m> Survey<'_, 'm> {
    fn measure(&mut self, nodes: &'m [proto::Node], depth: usize) -> Result<Extent> {
        check_depth(depth)?;
        let mut total = Extent { nodes: nodes.len(), ..Extent::default() };
        let mut include = |inner: Extent| {
            total.nodes = total.nodes.saturating_add(inner.nodes);
            total.expanded = total.expanded.saturating_add(inner.expanded);
            total.depth = total.depth.max(inner.depth + 1);
        };
        for node in nodes {
            for body in node.attributes.iter().filter_map(|attribute| attribute.graph.as_deref()) {
                include(self.measure(&body.nodes, depth + 1)?);
            }
            match (self.rules.rule(node), self.functions.called_by(node)) {
                (Some(_), _) => {}
                (None, Some(function)) => {
                    let body = match self.measured.get(&key(node)) {
                        Some(&body) => body,
                        None => self.measure(&function.nodes, depth + 1)?,
                    };
                    self.measured.insert(key(node), body);
                    include(Extent { expanded: body.nodes, ..body });
                }
                (None, None) => {
                    let name = match key(node) {
                        ["", operator, _] => operator.to_owned(),
                        [domain, operator, _] => format!("{domain}.{operator}"),
                    };
                    self.unknown.add(name, name_of(node));
                }
            }
        }
        check_depth(depth + total.depth)?;
        Ok(total)
    }
}
