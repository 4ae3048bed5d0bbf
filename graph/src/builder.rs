//! Building a graph node by node.

use std::sync::Arc;

use smallvec::SmallVec;
use stepwell_components::entities::{Name, Origin};
use stepwell_components::op::Op;
use stepwell_components::port::{Dim, Port};
use stepwell_components::{DType, Element, Result, Tensor, ensure, error};

use crate::ops::{Gate, LoopEntrance, LoopExit, Merge, is_loop};
use crate::{Graph, Node, Scope, ValueId, ValueInfo, Weight};

/// Counted after a reader has composed its operators.
const MOST_NODES: usize = 1 << 22;

/// What the body of a loop is given.
#[derive(Clone, Debug)]
pub struct LoopBody {
    /// The iteration number, an `i64` scalar that counts from 0.
    pub iteration: ValueId,
    /// The carried values.
    pub carried: Vec<ValueId>,
}

/// What the body of a loop gives back.
#[derive(Clone, Debug, Default)]
pub struct LoopResults {
    /// Whether to turn again. Without it, the loop runs all its trips.
    pub again: Option<ValueId>,
    /// The carried values for the next iteration.
    pub carried: Vec<ValueId>,
    /// Values to stack along a new first axis, each with its shape for a loop that never turns.
    pub scanned: Vec<(ValueId, Vec<usize>)>,
}

/// Builds a [`Graph`], checking types as it goes. Shapes are checked when the graph runs.
#[derive(Debug, Default)]
pub struct GraphBuilder {
    pub(crate) graph: Graph,
    /// The open scopes inside the root, innermost last.
    pub(crate) scopes: Vec<Scope>,
    pub(crate) origin: Option<Origin>,
    pub(crate) weights: Vec<Weight>,
    after: Vec<ValueId>,
}

impl GraphBuilder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares an input. Each dimension is a size, a name, or a [`Dim`].
    pub fn input<D: Into<Dim>>(
        &mut self,
        name: &str,
        dtype: DType,
        dims: impl IntoIterator<Item = D>,
    ) -> ValueId {
        let dims = Some(dims.into_iter().map(Into::into).collect());
        self.declare_input(Port::new(name, dtype, dims))
    }

    /// Declares an input, whose rank may be unknown.
    pub fn declare_input(&mut self, port: Port) -> ValueId {
        let (name, dtype) = (port.name.clone(), port.dtype);
        let value = self.graph.add_value(ValueInfo {
            name,
            is_named: true,
            dtype,
            constant: None,
            scope: Scope::Root,
        });
        self.graph.inputs.push((port, value));
        value
    }

    /// Declares an output.
    pub fn output(&mut self, name: &str, value: ValueId) -> Result {
        self.declare_output(name, value, None)
    }

    /// Declares an output, with a shape that is reported but not enforced.
    pub fn declare_output(&mut self, name: &str, value: ValueId, dims: Option<Vec<Dim>>) -> Result {
        self.declare_port(Port::new(name, self.visible(value)?.dtype, dims), value)
    }

    /// Declares an output of any form. Its [parts](Port::parts) follow all the other outputs.
    pub fn declare_port(&mut self, port: Port, value: ValueId) -> Result {
        let (name, dtype) = (&port.name, self.visible(value)?.dtype);
        ensure!(self.scopes.is_empty(), Invalid, "output '{name}' is declared in a branch or loop");
        ensure!(dtype == port.dtype, Invalid, "output '{name}': expected {port}, got {dtype}");
        self.graph.outputs.push((port, value));
        Ok(())
    }

    /// Adds a constant.
    pub fn constant(&mut self, tensor: impl Into<Arc<Tensor>>) -> ValueId {
        let tensor: Arc<Tensor> = tensor.into();
        let name = format!("constant_{}", self.graph.values.len()).into();
        let dtype = tensor.dtype();
        self.graph.add_value(ValueInfo {
            name,
            is_named: false,
            dtype,
            constant: Some(tensor),
            scope: Scope::Root,
        })
    }

    /// Adds a constant of rank 0.
    pub fn scalar<T: Element>(&mut self, value: T) -> ValueId {
        self.constant(Tensor::scalar(value))
    }

    /// Adds a constant list of `i64`, such as a shape or axes.
    pub fn integers(&mut self, values: &[i64]) -> ValueId {
        self.constant(Tensor::vector(values))
    }

    /// Names a value, so that it can be pinned.
    pub fn name(&mut self, value: ValueId, name: impl Into<Name>) {
        let info = &mut self.graph.values[value.index()];
        (info.name, info.is_named) = (name.into(), true);
    }

    /// Attributes the nodes added from now on to `origin`, and returns the one that held before.
    /// Without one, nodes are named after their operator and position.
    pub fn set_origin(&mut self, origin: Option<Origin>) -> Option<Origin> {
        std::mem::replace(&mut self.origin, origin)
    }

    /// Orders the next node after the one that computes `value`.
    pub fn after(&mut self, value: ValueId) -> &mut Self {
        self.after.push(value);
        self
    }

    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Adds a node, and returns its first output.
    pub fn apply(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Result<ValueId> {
        let outputs = self.apply_many(op, inputs)?;
        outputs.first().copied().ok_or_else(|| error!(Invalid, "the operator has no output"))
    }

    /// Adds a node, and returns all its outputs.
    pub fn apply_many(
        &mut self,
        op: impl Into<Op>,
        inputs: &[ValueId],
    ) -> Result<SmallVec<ValueId, 1>> {
        let op = op.into();
        for &value in inputs.iter().chain(&self.after) {
            self.visible(value).map_err(|error| self.origin_of(&op).blame(error))?;
        }
        let outputs = self.push_unchecked(op, inputs)?;
        if let (None, Some(node)) = (&self.origin, self.graph.nodes.last())
            && !is_loop(&node.op)
        {
            let all =
                |values: &[ValueId]| values.iter().copied().map(Some).collect::<SmallVec<_, 4>>();
            self.record_source(node.origin.0[0].clone(), all(inputs), all(&outputs));
        }
        Ok(outputs)
    }

    /// Adds an `If`: only the side that `condition` picks is planned and run.
    pub fn branch(
        &mut self,
        condition: ValueId,
        mut side: impl FnMut(&mut Self, bool) -> Result<Vec<ValueId>>,
    ) -> Result<Vec<ValueId>> {
        let gate = self.apply(Gate, &[condition])?;
        let mut build = |when| self.side(gate, when, |builder| side(builder, when));
        let (taken, otherwise) = (build(true)?, build(false)?);
        let (count, other) = (taken.len(), otherwise.len());
        ensure!(count == other, Invalid, "one branch has {count} results and the other {other}");
        taken.into_iter().zip(otherwise).map(|(a, b)| self.merge(gate, a, b)).collect()
    }

    /// Adds nodes that run only if `gate`, the result of a [`Gate`], is `when`. With
    /// [`merge`](Self::merge), it makes a branch whose results are known only after both sides.
    pub fn side<T>(
        &mut self,
        gate: ValueId,
        when: bool,
        build: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.visible(gate)?;
        self.within(Scope::Branch(gate, when), build)
    }

    /// The value of whichever [`side`](Self::side) of `gate` runs.
    pub fn merge(&mut self, gate: ValueId, taken: ValueId, otherwise: ValueId) -> Result<ValueId> {
        for (value, when) in [(taken, true), (otherwise, false)] {
            self.side(gate, when, |builder| builder.visible(value).map(drop))?;
        }
        Ok(self.push_unchecked(Merge, &[gate, taken, otherwise])?[0])
    }

    /// Runs `build`, and takes back the nodes and constants that it added if it gives nothing. It
    /// must declare no input, output or weight.
    pub fn attempt<T>(
        &mut self,
        build: impl FnOnce(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (values, nodes, sources) =
            (self.graph.values.len(), self.graph.nodes.len(), self.graph.sources.len());
        let result = build(self)?;
        if result.is_none() {
            self.graph.values.truncate(values);
            self.graph.nodes.truncate(nodes);
            Arc::make_mut(&mut self.graph.sources).truncate(sources);
        }
        Ok(result)
    }

    /// Adds a `Loop` of at most `trips` iterations, which is entered only if `enter` holds.
    /// Returns the final carried values, then the stacked ones.
    pub fn repeat(
        &mut self,
        trips: ValueId,
        enter: Option<ValueId>,
        initial: &[ValueId],
        body: impl FnOnce(&mut Self, LoopBody) -> Result<LoopResults>,
    ) -> Result<Vec<ValueId>> {
        let always = self.scalar(true);
        let inputs = [&[trips, enter.unwrap_or(always)], initial].concat();
        let given = self.apply_many(LoopEntrance, &inputs)?;
        let (iteration, scope) = (given[0], Scope::Body(given[0]));
        given.iter().for_each(|value| self.graph.values[value.index()].scope = scope);

        let (inputs, declared) = self.within(scope, |builder| {
            let results = body(builder, LoopBody { iteration, carried: given[1..].to_vec() })?;
            let dtypes = |values: &[ValueId]| -> Result<Vec<DType>> {
                values.iter().map(|&value| Ok(builder.visible(value)?.dtype)).collect()
            };
            let (before, next) = (dtypes(initial)?, dtypes(&results.carried)?);
            ensure!(
                before == next,
                Invalid,
                "the loop takes {before:?} but its body gives {next:?}"
            );
            let (scanned, declared): (Vec<_>, Vec<_>) = results.scanned.into_iter().unzip();
            let control = vec![iteration, results.again.unwrap_or(always)];
            let inputs = [control, results.carried, scanned].concat();
            dtypes(&inputs)?;
            Ok((inputs, declared))
        })?;
        Ok(self.push_unchecked(LoopExit { declared }, &inputs)?.into_vec())
    }

    /// Ends the building.
    pub fn finish(mut self) -> Graph {
        self.graph.append_weights(self.weights);
        self.graph
    }

    fn within<T>(&mut self, scope: Scope, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.scopes.push(scope);
        let result = build(self);
        self.scopes.pop();
        result
    }

    pub(crate) fn visible(&self, value: ValueId) -> Result<&ValueInfo> {
        let info = self.graph.values.get(value.index());
        let info = info.ok_or_else(|| error!(Invalid, "a value belongs to another graph"))?;
        let open = info.scope == Scope::Root || self.scopes.contains(&info.scope);
        ensure!(open, Invalid, "'{}' is used outside its branch or loop", info.name);
        Ok(info)
    }

    fn origin_of(&self, op: &Op) -> Origin {
        let numbered =
            || Origin::new(format!("{}_{}", op.name(), self.graph.nodes.len()), op.name());
        self.origin.clone().unwrap_or_else(numbered)
    }

    /// Adds a node that may read values of a scope that is not open.
    pub(crate) fn push_unchecked(
        &mut self,
        op: impl Into<Op>,
        inputs: &[ValueId],
    ) -> Result<SmallVec<ValueId, 1>> {
        let op = op.into();
        let origin = self.origin_of(&op);
        let after = std::mem::take(&mut self.after);
        ensure!(
            self.graph.nodes.len() < MOST_NODES,
            Unsupported,
            "a graph may have at most {MOST_NODES} nodes"
        );
        let dtype = |&input| self.graph.value(input).dtype;
        let dtypes: SmallVec<DType, 8> = inputs.iter().map(dtype).collect();
        let dtypes = op.dtypes(&dtypes).map_err(|error| origin.blame(error))?;
        let scope = self.scopes.last().copied().unwrap_or_default();
        let add = |(index, dtype)| {
            let node = &origin.0[0].name;
            let name = if index == 0 { node.clone() } else { format!("{node}:{index}").into() };
            self.graph.add_value(ValueInfo { name, is_named: false, dtype, constant: None, scope })
        };
        let outputs: SmallVec<_, _> = dtypes.into_iter().enumerate().map(add).collect();
        let inputs = SmallVec::from(inputs);
        self.graph.nodes.push(Node { origin, op, inputs, outputs: outputs.clone(), after, scope });
        Ok(outputs)
    }
}
