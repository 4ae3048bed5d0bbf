//! What one launch has the GPU do, with every address filled in.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use ahash::AHashMap;
use stepwell_components::accelerator::Recorder;
use stepwell_components::entities::Origin;
use stepwell_components::{Error, Result};

use crate::gpu::{Function, Gpu};
use crate::libraries::{Convolution, Product};
use crate::source::Variant;

/// How many blocks a kernel has along two axes, and how many threads each has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: [u32; 2],
    pub threads: u32,
}

/// What a command does with its words.
#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// Launches a generated kernel, whose one argument they are.
    Kernel(Variant, Grid),
    /// Calls cuBLASLt on the two operands, the result and the workspace that they point to.
    Product(Arc<Product>),
    /// The same with cuDNN.
    Convolution(Arc<Convolution>),
    /// Moves on to the next side stream.
    Branch,
    /// Returns to the main stream, which waits for the others.
    Join,
}

#[derive(Clone)]
pub(crate) struct Command {
    pub action: Action,
    words: Range<usize>,
    /// The engine's kernel that it belongs to.
    pub kernel: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Commands {
    pub list: Vec<Command>,
    words: Vec<u64>,
    /// The function of each generated kernel in the list, in order.
    pub functions: Vec<Function>,
    /// Whether one of them may reject its data.
    pub checks: bool,
}

impl Commands {
    pub(crate) fn words(&self, command: &Command) -> &[u64] {
        &self.words[command.words.clone()]
    }

    /// The generated kernels.
    pub(crate) fn kernels(&self) -> impl Iterator<Item = (Variant, Grid, &[u64])> + Clone {
        self.list.iter().filter_map(|command| match command.action {
            Action::Kernel(variant, grid) => Some((variant, grid, self.words(command))),
            _ => None,
        })
    }
}

/// Hashes all but the grids and arguments of generated kernels, which a graph can be given anew.
pub(crate) struct Structure<'a>(pub &'a Commands);

impl Structure<'_> {
    pub(crate) fn matches(&self, other: &Commands) -> bool {
        let same = |(own, theirs): (&Command, &Command)| match (&own.action, &theirs.action) {
            (Action::Kernel(a, _), Action::Kernel(b, _)) => a == b,
            _ if self.0.words(own) != other.words(theirs) => false,
            (Action::Product(a), Action::Product(b)) => a == b,
            (Action::Convolution(a), Action::Convolution(b)) => a == b,
            (Action::Branch, Action::Branch) | (Action::Join, Action::Join) => true,
            _ => false,
        };
        self.0.list.len() == other.list.len() && self.0.list.iter().zip(&other.list).all(same)
    }
}

impl Hash for Structure<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for command in &self.0.list {
            match &command.action {
                Action::Kernel(variant, _) => variant.hash(state),
                Action::Product(product) => (product, self.0.words(command)).hash(state),
                Action::Convolution(convolution) => {
                    (convolution, self.0.words(command)).hash(state)
                }
                action => std::mem::discriminant(action).hash(state),
            }
        }
    }
}

/// Collects one session's commands, a launch at a time.
pub(crate) struct Writer {
    pub commands: Commands,
    kernel: u64,
    origins: AHashMap<u64, Origin>,
    /// Where a kernel reports that it has rejected its data.
    faults: u64,
}

impl Writer {
    pub(crate) fn new(faults: u64) -> Self {
        Self { commands: Commands::default(), kernel: 0, origins: AHashMap::new(), faults }
    }

    /// Replaces the commands by those that `record` gives, and has their kernels compiled.
    pub(crate) fn rewrite(
        &mut self,
        gpu: &Gpu,
        record: &mut dyn FnMut(&mut dyn Recorder) -> Result,
    ) -> Result {
        self.commands.list.clear();
        self.commands.words.clear();
        self.commands.checks = false;
        record(self)?;
        let mut functions = std::mem::take(&mut self.commands.functions);
        functions.clear();
        gpu.functions(self.commands.kernels().map(|(variant, ..)| variant), &mut functions)?;
        self.commands.functions = functions;
        Ok(())
    }

    /// Adds a command, and returns its words to be completed.
    pub(crate) fn push(&mut self, action: Action, words: &[u64]) -> &mut [u64] {
        let Commands { list, words: all, .. } = &mut self.commands;
        let start = all.len();
        all.extend_from_slice(words);
        list.push(Command { action, words: start..all.len(), kernel: self.kernel });
        &mut all[start..]
    }

    /// The words of a `Fault` argument of the current kernel.
    pub(crate) fn fault(&mut self) -> [u64; 2] {
        self.commands.checks = true;
        [self.faults, self.kernel]
    }

    /// Attributes `error` to the nodes of `kernel`.
    pub(crate) fn blame(&self, kernel: u64, error: Error) -> Error {
        match self.origins.get(&kernel) {
            Some(origin) => origin.blame(error),
            None => error,
        }
    }
}

impl Recorder for Writer {
    fn begin_kernel(&mut self, id: u64, origin: &Origin) {
        self.kernel = id;
        self.origins.entry(id).or_insert_with(|| origin.clone());
    }

    fn branch(&mut self) {
        self.push(Action::Branch, &[]);
    }

    fn join(&mut self) {
        self.push(Action::Join, &[]);
    }
}
