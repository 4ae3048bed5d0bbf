//! Steps whose inputs or outputs are sequences or optionals.

use stepwell_components::entities::Name;
use stepwell_components::{Result, Tensor, Value};

use crate::{Model, Outputs, Session};

impl Model {
    /// The plain tensors that give these values to a step, each with the name of its port. An
    /// optional input that is left out is absent.
    pub fn split_values<'a, N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, &'a Value)>,
    ) -> Result<Vec<(Name, Tensor)>> {
        let mut tensors = Vec::new();
        for (name, value) in inputs {
            tensors.extend(self.input(name.as_ref())?.split(value)?);
        }
        for port in self.inputs().iter().filter(|port| port.form.is_optional()) {
            if tensors.iter().all(|(name, _)| *name != port.name) {
                tensors.extend(port.split(&Value::Absent)?);
            }
        }
        Ok(tensors)
    }
}

impl Session {
    /// Runs one step on values of any [`Form`](crate::Form), and returns all outputs in the model's
    /// order. An optional input that is left out is absent. Unlike [`run`](Self::run), this copies.
    pub fn run_values<'a, N: AsRef<str>>(
        &mut self,
        inputs: impl IntoIterator<Item = (N, &'a Value)>,
    ) -> Result<Vec<Value>> {
        let model = self.model.clone();
        let tensors = model.split_values(inputs)?;
        let outputs = self.run(tensors.iter().map(|(name, tensor)| (&**name, tensor.view())))?;
        model.outputs().iter().map(|port| outputs.value(&port.name)).collect()
    }
}

impl Outputs<'_> {
    /// A copy of the output called `name`, whatever its form.
    pub fn value(&self, name: &str) -> Result<Value> {
        let ports = &self.model.outputs;
        ports.list[ports.find(name, 0)?].join(|name| self.get(name))
    }
}
