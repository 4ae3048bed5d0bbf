//! What a session keeps from step to step: carried inputs and weights, and their files.

use std::path::Path;
use std::sync::Arc;

use stepwell_components::{Result, Tensor, bail};
use stepwell_formats::files;
use stepwell_graph::ops::Random;

use crate::Session;

/// The name in a state file of the seed and the step, which say where the random sequence is.
const RANDOM_POSITION: &str = "stepwell.random";

impl Session {
    /// A copy of a weight as it is now, or of the state of a carried input unless it has none yet.
    pub fn state(&mut self, name: &str) -> Result<Option<Tensor>> {
        let input = self.model.0.inputs.find(name, 0)?;
        match self.fixed_weight(input) {
            Some(weight) => Ok(Some(Tensor::clone(&weight))),
            None => self.scheduler()?.state(input),
        }
    }

    /// Forgets all carried state and returns to the model's weights, so that the next step starts
    /// afresh.
    pub fn reset_state(&mut self) -> Result {
        self.set_state(Vec::new())
    }

    /// Writes the carried state to a safetensors file, under the names of its inputs, and with it
    /// every weight if the model updates any. A file that exists is replaced only once the new one
    /// is whole.
    pub fn save_state(&mut self, path: impl AsRef<Path>) -> Result {
        let model = self.model.clone();
        let (graph, ports) = (model.graph(), &model.0.inputs.list);
        let mut states = Vec::new();
        for input in self.carried_inputs().collect::<Vec<_>>() {
            let state = self.scheduler()?.state(input)?;
            states.extend(state.map(|state| (&*ports[input].name, Arc::new(state))));
        }
        let trains = graph.updates().len() > 0;
        for (input, port) in ports.iter().enumerate() {
            let is_own =
                |weight: &_| trains || !Arc::ptr_eq(weight, &model.0.weight(input).initial);
            let weight = self.fixed_weight(input).filter(is_own);
            states.extend(weight.map(|weight| (&*port.name, weight)));
        }
        if graph.nodes().iter().any(|node| node.op.is::<Random>()) {
            let position = Tensor::vector(&self.scheduler.random_position());
            states.push((RANDOM_POSITION, Arc::new(position)));
        }
        let states: Vec<_> = states.iter().map(|(name, state)| (*name, &**state)).collect();
        files::write_safetensors(path, &states)
    }

    /// Replaces the carried state and the weights by those in a safetensors file, such as
    /// [`save_state`](Self::save_state) writes. What the file leaves out starts afresh. If it does
    /// not fit, nothing changes.
    ///
    /// A tensor that the model does not know is an error, unless the file has all of the model's
    /// weights. So what a training step saved, with its optimiser's, fits the network alone.
    pub fn restore_state(&mut self, path: impl AsRef<Path>) -> Result {
        let tensors = files::read_safetensors(&path)?;
        self.set_state(tensors).map_err(|error| error.context(path.as_ref().display()))
    }

    fn set_state(&mut self, tensors: Vec<(String, Tensor)>) -> Result {
        let model = self.model.clone();
        let (inputs, listed) = (&model.0.inputs, model.0.first_weight());
        let mut values: Vec<Option<Arc<Tensor>>> = vec![None; inputs.list.len()];
        let (mut unknown, mut random) = (None, None);
        for (name, tensor) in tensors {
            if name == RANDOM_POSITION {
                let Ok(&[seed, step]) = tensor.as_slice::<u64>() else {
                    bail!(Format, "'{name}' should be two u64")
                };
                random = Some([seed, step]);
                continue;
            }
            match inputs.find(&name, 0) {
                Ok(input) => {
                    inputs.list[input].check(tensor.dtype(), tensor.shape())?;
                    values[input] = Some(Arc::new(tensor));
                }
                Err(error) => unknown = unknown.or(Some(error)),
            }
        }
        let weights = &values[listed..];
        let is_whole = !weights.is_empty() && weights.iter().all(Option::is_some);
        unknown.filter(|_| !is_whole).map_or(Ok(()), Err)?;

        for (value, weight) in values[listed..].iter_mut().zip(model.graph().weights()) {
            value.take_if(|value| {
                value.bytes() == weight.initial.bytes() && value.shape() == weight.initial.shape()
            });
            value.get_or_insert_with(|| Arc::clone(&weight.initial));
        }
        let (states, fixed) = values.split_at(model.0.first_fixed_weight);
        let states = states.iter().enumerate();
        let states: Vec<_> =
            states.filter_map(|(input, state)| Some((input, state.as_ref()?.view()))).collect();
        self.scheduler()?.set_states(&states)?;
        for (input, value) in (model.0.first_fixed_weight..).zip(fixed.iter().flatten()) {
            if self.fixed_weight(input).is_some_and(|current| !Arc::ptr_eq(&current, value)) {
                let position = self.thaw(input) - model.0.first_fixed_weight;
                self.thawed[position] = Arc::clone(value);
            }
        }
        random.into_iter().for_each(|position| self.scheduler.set_random_position(position));
        Ok(())
    }

    /// The session's value of the model's input number `input`, if that is a weight that no step
    /// updates.
    fn fixed_weight(&self, input: usize) -> Option<Arc<Tensor>> {
        let model = &self.model.0;
        let value = || match self.thawed_position(input) {
            Some(position) => &self.thawed[position],
            None => &model.weight(input).initial,
        };
        (input >= model.first_fixed_weight).then(|| Arc::clone(value()))
    }

    fn thawed_position(&self, input: usize) -> Option<usize> {
        let weight = input.checked_sub(self.model.0.first_weight())?;
        self.variant.thawed.iter().position(|&thawed| thawed == weight)
    }

    /// The position among the program's inputs of the model's input number `input`. A weight that
    /// was compiled as a constant becomes an input, from the next step on.
    pub(crate) fn thaw(&mut self, input: usize) -> usize {
        let first = self.model.0.first_fixed_weight;
        if input < first {
            return input;
        }
        let position = self.thawed_position(input).unwrap_or_else(|| {
            self.variant.thawed.push(input - self.model.0.first_weight());
            self.thawed.push(Arc::clone(&self.model.0.weight(input).initial));
            self.is_stale = true;
            self.thawed.len() - 1
        });
        first + position
    }
}
