//! Many steps in one call.

use std::ops::ControlFlow;

use stepwell_components::{Result, Tensor, TensorView};

use crate::{Outputs, Session};

struct Entry {
    name: String,
    /// The value to give, or storage for the next one.
    tensor: Option<Tensor>,
    is_set: bool,
}

/// Inputs for the next of many steps. One that is not set keeps the value that it had.
#[derive(Default)]
pub struct Inputs(Vec<Entry>);

impl Inputs {
    /// No inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// The inputs that are set.
    pub fn iter(&self) -> impl Iterator<Item = (&str, TensorView<'_>)> {
        let set = self.0.iter().filter(|entry| entry.is_set);
        set.filter_map(|entry| Some((&*entry.name, entry.tensor.as_ref()?.view())))
    }

    fn entry(&mut self, name: &str) -> &mut Entry {
        let position = self.0.iter().position(|entry| entry.name == name).unwrap_or_else(|| {
            self.0.push(Entry { name: name.into(), tensor: None, is_set: false });
            self.0.len() - 1
        });
        &mut self.0[position]
    }

    /// Sets an input.
    pub fn set(&mut self, name: &str, tensor: Tensor) {
        let entry = self.entry(name);
        (entry.tensor, entry.is_set) = (Some(tensor), true);
    }

    /// Sets an input to a copy of `value`. While its shape stays the same, this allocates nothing.
    pub fn write(&mut self, name: &str, value: TensorView<'_>) -> Result {
        let entry = self.entry(name);
        match &mut entry.tensor {
            Some(tensor) if (tensor.dtype(), tensor.shape()) == (value.dtype(), value.shape()) => {
                value.copy_to(&Default::default(), tensor.bytes_mut());
            }
            tensor => *tensor = Some(value.to_tensor()?),
        }
        entry.is_set = true;
        Ok(())
    }
}

impl<N: AsRef<str>> FromIterator<(N, Tensor)> for Inputs {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        let mut inputs = Self::new();
        tensors.into_iter().for_each(|(name, tensor)| inputs.set(name.as_ref(), tensor));
        inputs
    }
}

impl<N: AsRef<str>, const COUNT: usize> From<[(N, Tensor); COUNT]> for Inputs {
    fn from(tensors: [(N, Tensor); COUNT]) -> Self {
        tensors.into_iter().collect()
    }
}

impl Session {
    /// Runs a step on each of the first `count` batches, and shows each step's outputs to
    /// `observe`. Returns the number of steps, which is lower if the batches run out or a system
    /// stops the call.
    ///
    /// The receiver of a [`sync_channel`](std::sync::mpsc::sync_channel) is a bounded queue of
    /// batches. No batch is taken from it that is not run.
    pub fn run_steps(
        &mut self,
        count: u64,
        batches: impl IntoIterator<Item: Into<Inputs>>,
        mut observe: impl FnMut(Outputs<'_>) -> Result,
    ) -> Result<u64> {
        let mut batches = batches.into_iter();
        let supply = |next: &mut Inputs| batches.next().map(|batch| *next = batch.into()).is_some();
        self.drive(count, Inputs::new(), supply, |outputs, _| {
            observe(outputs).map(ControlFlow::Continue)
        })
    }

    /// Runs up to `count` steps, starting on `first`. After each, `respond` sees its outputs and
    /// writes the next inputs, or breaks. Returns the number of steps.
    ///
    /// ```
    /// # use std::ops::ControlFlow;
    /// # use stepwell::{DType, Engine, GraphBuilder, Tensor, ops::Binary};
    /// # let mut graph = GraphBuilder::new();
    /// # let x = graph.input("x", DType::I64, [1]);
    /// # let doubled = graph.apply(Binary::Add, &[x, x])?;
    /// # graph.output("doubled", doubled)?;
    /// # let mut session = Engine::new().model(graph.finish()).session()?;
    /// let steps = session.run_steps_with(100, [("x", Tensor::vector(&[1i64]))], |outputs, next| {
    ///     let doubled = outputs.get("doubled")?;
    ///     next.write("x", doubled)?;
    ///     let is_large = doubled.as_slice::<i64>()?[0] > 1000;
    ///     Ok(if is_large { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    /// })?;
    /// assert_eq!(steps, 10);
    /// # Ok::<(), stepwell::Error>(())
    /// ```
    pub fn run_steps_with(
        &mut self,
        count: u64,
        first: impl Into<Inputs>,
        respond: impl FnMut(Outputs<'_>, &mut Inputs) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        self.drive(count, first.into(), |_| true, respond)
    }

    fn drive(
        &mut self,
        count: u64,
        first: Inputs,
        supply: impl FnMut(&mut Inputs) -> bool,
        respond: impl FnMut(Outputs<'_>, &mut Inputs) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        let steps = self.repeat(count, first, supply, respond);
        self.scheduler.settle().and(steps)
    }

    fn repeat(
        &mut self,
        count: u64,
        mut next: Inputs,
        mut supply: impl FnMut(&mut Inputs) -> bool,
        mut respond: impl FnMut(Outputs<'_>, &mut Inputs) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        // Two sets, because outputs may borrow the current one while the next is written.
        let mut current: Vec<Option<Tensor>> = vec![None; self.model.0.inputs.list.len()];
        let (mut steps, mut goes_again) = (0, count > 0);
        while goes_again && supply(&mut next) {
            for (position, entry) in next.0.iter_mut().enumerate() {
                if std::mem::take(&mut entry.is_set) {
                    let index = self.thaw(self.model.0.inputs.find(&entry.name, position)?);
                    std::mem::swap(&mut entry.tensor, &mut current[index]);
                }
            }
            let outputs = self.step((steps == 0).then_some(count), |_, bindings| {
                let mut given = current
                    .iter()
                    .enumerate()
                    .filter_map(|(index, tensor)| Some((index, tensor.as_ref()?)));
                given.try_for_each(|(index, tensor)| bindings.input(index, tensor.view()))
            })?;
            goes_again = respond(outputs, &mut next)?.is_continue() && outputs.results.goes_again();
            steps += 1;
            // A value given to a carried input starts its state, and must not reset it again.
            self.carried_inputs().for_each(|input| current[input] = None);
        }
        Ok(steps)
    }
}
