//! Named weights: inputs whose value the model supplies.
//!
//! They follow the listed inputs, those that a step updates first. The new values of those follow
//! the listed outputs, and every session carries them. The others are [frozen](Graph::freeze) into
//! constants before a graph is compiled, unless a caller has given them another value.

use std::sync::Arc;

use stepwell_components::port::{Dim, Port};
use stepwell_components::program::{Carry, CarryMode};
use stepwell_components::{Result, Tensor, ensure, error};

use crate::{Graph, GraphBuilder, Scope, ValueId, ValueInfo};

/// A tensor of a model that has a name, by which it can be read, replaced and saved.
#[derive(Clone, Debug)]
pub struct Weight {
    /// Its name and type, and the shapes that it may have.
    pub port: Port,
    /// Its value in the model.
    pub initial: Arc<Tensor>,
    value: ValueId,
    /// Its value after a step, as the builder was told.
    update: Option<ValueId>,
}

impl Weight {
    /// Whether each step gives it a new value.
    pub fn is_updated(&self) -> bool {
        self.update.is_some()
    }
}

impl GraphBuilder {
    /// Adds a weight that keeps its shape.
    pub fn weight(&mut self, name: &str, initial: impl Into<Arc<Tensor>>) -> ValueId {
        let initial: Arc<Tensor> = initial.into();
        let dims = initial.shape().iter().copied().map(Dim::Fixed).collect();
        self.declare_weight(name, initial, Some(dims))
    }

    /// Adds a weight that may be replaced by any tensor of its type that fits `dims`.
    pub fn declare_weight(
        &mut self,
        name: &str,
        initial: impl Into<Arc<Tensor>>,
        dims: Option<Vec<Dim>>,
    ) -> ValueId {
        let initial: Arc<Tensor> = initial.into();
        let mut port = Port::new(name, initial.dtype(), dims);
        if port.check(port.dtype, initial.shape()).is_err() {
            port.dims = None;
        }
        let (name, dtype) = (port.name.clone(), port.dtype);
        let info = ValueInfo { name, is_named: true, dtype, constant: None, scope: Scope::Root };
        let value = self.graph.add_value(info);
        self.weights.push(Weight { port, initial, value, update: None });
        value
    }

    /// Has each step that succeeds end by giving `weight` the value `next`. Nodes that read
    /// `weight` see what it was when the step began.
    pub fn update(&mut self, weight: ValueId, next: ValueId) -> Result {
        let position = self.position_of(weight);
        let position = position.ok_or_else(|| error!(Invalid, "only a weight can be updated"))?;
        let (port, dtype) = (&self.weights[position].port, self.visible(next)?.dtype);
        let name = &port.name;
        ensure!(self.scopes.is_empty(), Invalid, "'{name}' is updated in a branch or loop");
        ensure!(dtype == port.dtype, Invalid, "cannot update '{name}', {port}, with {dtype}");
        self.weights[position].update = Some(next);
        Ok(())
    }

    /// The elements of a constant, or of a weight, for a rule whose nodes depend on them. The
    /// weight then becomes a constant, since a new value would not reach those nodes.
    pub fn settle(&mut self, value: ValueId) -> Option<Arc<Tensor>> {
        if let Some(position) = self.position_of(value).filter(|&at| !self.weights[at].is_updated())
        {
            self.graph.values[value.index()].constant = Some(self.weights.remove(position).initial);
        }
        self.graph.values.get(value.index())?.constant.clone()
    }

    fn position_of(&self, value: ValueId) -> Option<usize> {
        self.weights.binary_search_by_key(&value, |weight| weight.value).ok()
    }
}

impl Graph {
    /// The named weights, those that a step updates first.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// How each updated weight gets its new value.
    pub fn updates(&self) -> impl ExactSizeIterator<Item = Carry> + use<> {
        let count = self.weights.partition_point(Weight::is_updated);
        let input = self.inputs.len() - self.weights.len();
        let output = self.outputs.len() - self.summaries - count;
        let mode = CarryMode::Swap;
        (0..count).map(move |index| Carry { input: input + index, output: output + index, mode })
    }

    /// Makes constants of the weights that no step updates, except those at the positions in
    /// `replaced`, which become the last inputs in that order.
    pub fn freeze(&mut self, replaced: &[usize]) {
        let updated = self.updates().len();
        self.inputs.truncate(self.inputs.len() - (self.weights.len() - updated));
        let mut rest: Vec<_> = self.weights.drain(updated..).map(Some).collect();
        let kept = replaced.iter().filter_map(|at| rest.get_mut(at.checked_sub(updated)?)?.take());
        for weight in kept {
            self.inputs.push((weight.port.clone(), weight.value));
            self.weights.push(weight);
        }
        for weight in rest.into_iter().flatten() {
            self.values[weight.value.index()].constant = Some(weight.initial);
        }
    }

    /// Calls `change` while the weights that no step updates are constants, which it may replace.
    pub(crate) fn with_fixed_weights<T>(&mut self, change: impl FnOnce(&mut Self) -> T) -> T {
        let (updated, nothing) = (self.updates().len(), Arc::new(Tensor::scalar(false)));
        for weight in &mut self.weights[updated..] {
            let initial = std::mem::replace(&mut weight.initial, Arc::clone(&nothing));
            self.values[weight.value.index()].constant = Some(initial);
        }
        let outcome = change(self);
        for weight in &mut self.weights[updated..] {
            let constant = self.values[weight.value.index()].constant.take();
            weight.initial = constant.expect("a constant can only be replaced");
        }
        outcome
    }

    /// Puts a builder's weights behind the listed inputs and outputs.
    pub(crate) fn append_weights(&mut self, mut weights: Vec<Weight>) {
        weights.sort_by_key(|weight| !weight.is_updated());
        for weight in &weights {
            self.inputs.push((weight.port.clone(), weight.value));
            self.outputs.extend(weight.update.map(|next| (weight.port.clone(), next)));
        }
        self.weights = weights;
    }
}
