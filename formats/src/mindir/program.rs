//! A model's functions and primitives, and how its functions jump to each other.
//!
//! MindSpore writes control flow as functions that end by calling the next. Those tail calls are
//! the edges of an ordinary flow graph, in which a `while` is a cycle.

use ahash::{AHashMap, AHashSet};
use prost::Message;
use stepwell_components::{Result, bail, ensure, error};

use super::proto;

/// So many bytes of a node and its primitive take about as long to read as the node itself.
const BYTES_PER_WORK: usize = 1024;

/// What a node does.
#[derive(Clone, Copy)]
pub(super) enum Action<'m> {
    Constant,
    Primitive(&'m proto::Primitive),
    /// Calls the function or closure of this name.
    Call(&'m str),
}

impl Action<'_> {
    fn is(self, operators: &[&str]) -> bool {
        matches!(self, Self::Primitive(primitive) if operators.contains(&&primitive.operator[..]))
    }
}

pub(super) struct Function<'m> {
    pub graph: &'m proto::Graph,
    pub nodes: Vec<(&'m proto::Node, Action<'m>)>,
    pub result: &'m str,
    /// The position of the call that it ends with, if the functions that it may reach are known.
    pub tail: Option<usize>,
    /// Those functions.
    targets: Vec<usize>,
    /// Whether it ends in a Python exception.
    pub raises: bool,
    /// The work of reading it once, which long names and settings add to.
    pub cost: usize,
}

pub(super) struct Program<'m> {
    /// The main graph comes first.
    pub functions: Vec<Function<'m>>,
}

impl<'m> Program<'m> {
    pub fn new(model: &'m proto::Model) -> Result<Self> {
        let Some(main) = &model.graph else { bail!(Format, "not a MindIR model: it has no graph") };
        let primitives = model.primitives.iter().map(|primitive| (&primitive.name[..], primitive));
        let primitives: AHashMap<_, _> = primitives.collect();
        let lengths: AHashMap<_, _> =
            primitives.iter().map(|(&name, found)| (name, found.encoded_len())).collect();
        let graphs = || [main].into_iter().chain(&model.functions);
        let numbers: AHashMap<_, _> = graphs().map(|graph| &graph.name[..]).zip(0..).collect();

        let action = |node: &'m proto::Node| match node.operator.strip_prefix("REF::") {
            Some(name) => Ok(primitives
                .get(name)
                .map_or(Action::Call(name), |&found| Action::Primitive(found))),
            None if node.operator == "Constant" => Ok(Action::Constant),
            None => Err(error!(
                Format,
                "'{}' is no entry of a table of primitives: the file is cut short or too old",
                node.operator
            )),
        };
        let function = |graph: &'m proto::Graph| {
            let [result] = &graph.outputs[..] else {
                bail!(Format, "function '{}' has {} results", graph.name, graph.outputs.len())
            };
            let nodes = graph.nodes.iter().map(|node| Ok((node, action(node)?)));
            let nodes: Vec<_> = nodes.collect::<Result<_>>()?;
            let bytes = |&(node, action): &(&proto::Node, Action<'_>)| match action {
                Action::Constant => 0,
                Action::Primitive(primitive) => node.encoded_len() + lengths[&primitive.name[..]],
                Action::Call(_) => node.encoded_len(),
            };
            let names = graph.inputs.iter().chain([result]).map(|port| port.name.len());
            let cost =
                nodes.len() + nodes.iter().map(bytes).chain(names).sum::<usize>() / BYTES_PER_WORK;
            Ok(Function { cost, ..Function::new(graph, nodes, &result.name, &numbers) })
        };
        ensure!(numbers.len() == graphs().count(), Format, "two functions have one name");
        Ok(Self { functions: graphs().map(function).collect::<Result<_>>()? })
    }

    /// The functions that `function` jumps to. One that raises is read where it is reached.
    pub fn successors(&self, function: usize) -> impl Iterator<Item = usize> {
        let targets = self.functions[function].targets.iter().copied();
        targets.filter(|&target| !self.functions[target].raises)
    }
}

impl<'m> Function<'m> {
    fn new(
        graph: &'m proto::Graph,
        nodes: Vec<(&'m proto::Node, Action<'m>)>,
        result: &'m str,
        numbers: &AHashMap<&str, usize>,
    ) -> Self {
        let raises = nodes.iter().any(|(_, action)| action.is(&["raise"]));
        let mut function =
            Self { graph, nodes, result, tail: None, targets: Vec::new(), raises, cost: 0 };
        if let Some((tail, targets)) = function.find_tail(numbers).filter(|_| !raises) {
            (function.tail, function.targets) = (Some(tail), targets);
        }
        function
    }

    /// With side effects, the last call is followed by nodes that only hand its tokens on.
    fn find_tail(&self, numbers: &AHashMap<&str, usize>) -> Option<(usize, Vec<usize>)> {
        let mut result = self.result;
        for (position, &(node, action)) in self.nodes.iter().enumerate().rev() {
            match action {
                Action::Call(callee) if node.output == result => {
                    return Some((position, self.targets_of(callee, numbers)?));
                }
                _ if node.output == result && action.is(&["Depend"]) => {
                    result = node.inputs.first()?;
                }
                Action::Constant => {}
                _ if action.is(&["Depend", "UpdateState", "Load", "MakeTuple", "TupleGetItem"]) => {
                }
                _ => return None,
            }
        }
        None
    }

    fn targets_of(&self, callee: &str, numbers: &AHashMap<&str, usize>) -> Option<Vec<usize>> {
        let operands = |name: &str, operator| {
            let (node, action) = self.nodes.iter().rfind(|(node, _)| node.output == name)?;
            action.is(&[operator]).then_some(&node.inputs[..])
        };
        let target = |name: &str| {
            let function = operands(name, "Partial").and_then(<[_]>::first);
            numbers.get(function.map_or(name, String::as_str)).copied()
        };
        match operands(callee, "Switch") {
            Some([_, taken, otherwise]) => Some(vec![target(taken)?, target(otherwise)?]),
            _ => Some(vec![target(callee)?]),
        }
    }
}

/// One function of a [`Flow`].
#[derive(Default)]
struct Block {
    /// The functions that jump to it from before it.
    earlier: Vec<usize>,
    /// Those that jump back to it, which makes it the header of a loop.
    later: Vec<usize>,
}

/// The functions that one call runs through before it returns.
pub(super) struct Flow(AHashMap<usize, Block>);

impl Flow {
    pub fn new(program: &Program<'_>, entry: usize) -> Self {
        let mut blocks = AHashMap::from([(entry, Block::default())]);
        let (mut path, mut on_path) =
            (vec![(entry, program.successors(entry))], AHashSet::from([entry]));
        while let Some((source, targets)) = path.last_mut() {
            let source = *source;
            let Some(target) = targets.next() else {
                on_path.remove(&source);
                path.pop();
                continue;
            };
            let (is_new, is_back) = (!blocks.contains_key(&target), on_path.contains(&target));
            let Block { earlier, later } = blocks.entry(target).or_default();
            if is_back { later } else { earlier }.push(source);
            if is_new {
                on_path.insert(target);
                path.push((target, program.successors(target)));
            }
        }
        Self(blocks)
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// How many jumps lead to `function`, apart from those that turn its loop.
    pub fn entries(&self, function: usize) -> usize {
        self.0.get(&function).map_or(0, |block| block.earlier.len())
    }

    /// The functions of the loop that `header` heads, if it heads one.
    pub fn loop_of(&self, header: usize) -> Option<AHashSet<usize>> {
        let mut pending =
            self.0.get(&header).filter(|block| !block.later.is_empty())?.later.clone();
        let mut members = AHashSet::from([header]);
        while let Some(member) = pending.pop() {
            if members.insert(member) {
                pending.extend(self.0[&member].earlier.iter().chain(&self.0[&member].later));
            }
        }
        Some(members)
    }
}
