//! Steps whose inputs or outputs are sequences or optionals.

use stepwell_components::{Result, Value};

use crate::{Outputs, Session};

impl Session {
    /// Runs one step on values of any [`Form`](crate::Form), and returns all outputs in the model's
    /// order. An optional input that is left out is absent. Unlike [`run`](Self::run), this copies.
    pub fn run_values<'a, N: AsRef<str>>(
        &mut self,
        inputs: impl IntoIterator<Item = (N, &'a Value)>,
    ) -> Result<Vec<Value>> {
        let (model, mut tensors) = (self.model.clone(), Vec::new());
        let ports = &model.0.inputs;
        for (position, (name, value)) in inputs.into_iter().enumerate() {
            tensors.extend(ports.list[ports.find(name.as_ref(), position)?].split(value)?);
        }
        for port in model.inputs().iter().filter(|port| port.form.is_optional()) {
            if tensors.iter().all(|(name, _)| *name != port.name) {
                tensors.extend(port.split(&Value::Absent)?);
            }
        }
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
