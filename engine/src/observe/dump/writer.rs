//! The thread that writes one step's dump, and the names of its files.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::SystemTime;

use super::Dump;
use crate::observe::TensorStatistics;
use crate::world::{Name, Side, Snapshot, SourceNode};
use crate::{DType, Error, Result, Tensor, ensure, error, files};

/// How many tensors may wait to be written before the step does.
const QUEUED: usize = 16;

/// The most bytes of a node's name, and of its operator, in a file's name. With the other parts,
/// that stays under the 255 that file systems allow.
const NAME_BYTES: usize = 120;
const OPERATOR_BYTES: usize = 40;

const FIXED_COLUMNS: [&str; 10] = [
    "Op Type",
    "Op Name",
    "Task ID",
    "Stream ID",
    "Timestamp",
    "IO",
    "Slot",
    "Data Size",
    "Data Type",
    "Shape",
];

/// One tensor to write.
pub(super) struct Entry<T = Tensor> {
    node: SourceNode,
    task: usize,
    microseconds: u128,
    side: Side,
    slot: usize,
    tensor: T,
}

impl Entry<Snapshot> {
    pub(super) fn now(
        node: SourceNode,
        task: usize,
        (side, slot): (Side, usize),
        tensor: Snapshot,
    ) -> Self {
        let microseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        Self { node, task, microseconds, side, slot, tensor }
    }

    fn wait(self) -> Result<Entry> {
        let Self { node, task, microseconds, side, slot, tensor } = self;
        Ok(Entry { node, task, microseconds, side, slot, tensor: tensor.wait()? })
    }
}

impl Entry {
    fn file_name(&self) -> String {
        let Self { node, task, microseconds, side, slot, tensor } = self;
        let operator = file_part(&node.operator, OPERATOR_BYTES);
        let (name, dtype) = (file_part(&node.name, NAME_BYTES), type_name(tensor.dtype()));
        format!("{operator}.{name}.{task}.0.{microseconds}.{side}.{slot}.DefaultFormat.{dtype}.npy")
    }

    fn fixed_cells(&self) -> [String; FIXED_COLUMNS.len()] {
        let sizes: Vec<String> = self.tensor.shape().iter().map(usize::to_string).collect();
        [
            as_text(&self.node.operator),
            as_text(&self.node.name),
            self.task.to_string(),
            "0".into(),
            self.microseconds.to_string(),
            self.side.to_string(),
            self.slot.to_string(),
            self.tensor.bytes().len().to_string(),
            type_name(self.tensor.dtype()).to_lowercase(),
            format!("({})", sizes.join(",")),
        ]
    }
}

/// A queue to a thread that lives for one step.
pub(super) struct Writer {
    queue: SyncSender<Entry<Snapshot>>,
    thread: JoinHandle<Result>,
}

impl Writer {
    pub(super) fn start(iteration: Iteration) -> Result<Self> {
        let (queue, entries) = sync_channel(QUEUED);
        let thread = std::thread::Builder::new().name("stepwell-dump".into());
        Ok(Self { queue, thread: thread.spawn(move || iteration.write(entries))? })
    }

    /// Queues `entry`, or gives the error that stopped the thread.
    pub(super) fn push(self, entry: Entry<Snapshot>) -> Result<Self> {
        match self.queue.send(entry) {
            Ok(()) => Ok(self),
            Err(_) => self.finish().and(Err(error!(Io, "the dump's thread has stopped"))),
        }
    }

    /// Waits until everything is written.
    pub(super) fn finish(self) -> Result {
        drop(self.queue);
        self.thread.join().unwrap_or_else(|_| Err(error!(Panic, "the dump's thread panicked")))
    }
}

/// One step of one session.
pub(super) struct Iteration {
    pub dump: Arc<Dump>,
    pub graph: usize,
    pub step: u64,
    /// The execution order, if this is the session's first step to be written.
    pub order: Option<Vec<Name>>,
}

impl Iteration {
    fn write(self, entries: Receiver<Entry<Snapshot>>) -> Result {
        let Self { dump, graph, step, .. } = &self;
        check_net_name(&dump.net_name)?;
        let rank = dump.folder.join("rank_0");
        let folder = rank.join(&dump.net_name).join(graph.to_string()).join(step.to_string());
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        self.write_order(&rank.join("execution_order"))?;

        let headings = dump.statistics.iter().map(|column| column.heading());
        let headings: Vec<&str> = FIXED_COLUMNS.into_iter().chain(headings).collect();
        let open = || Table::append(folder.join("statistic.csv"), &headings);
        let mut table = (!dump.statistics.is_empty()).then(open).transpose()?;
        for entry in entries {
            let entry = entry.wait()?;
            if let Some(table) = &mut table {
                let statistics = TensorStatistics::of(entry.tensor.view())?;
                let cells =
                    dump.statistics.iter().map(|column| column.cell(&entry.tensor, &statistics));
                table.row(entry.fixed_cells().into_iter().chain(cells))?;
            }
            if dump.tensors {
                let path = folder.join(entry.file_name());
                files::write_npy(path, for_numpy(entry.tensor, dump.sample)?.view())?;
            }
        }
        table.map_or(Ok(()), Table::close)
    }

    fn write_order(&self, folder: &Path) -> Result {
        let path = |stem| folder.join(format!("{stem}_execution_order_graph_{}.csv", self.graph));
        if let Some(order) = &self.order {
            fs::create_dir_all(folder).map_err(at(folder))?;
            File::create(path("ms_global")).map_err(at(folder))?;
            File::create(path("ms")).map_err(at(folder))?;
            let mut table = Table::append(path("ms"), &["NodeExecutionOrder-FullNameWithScope"])?;
            order.iter().try_for_each(|name| table.row([as_text(name)]))?;
            table.close()?;
        }
        let mut table = Table::append(path("ms_global"), &[])?;
        table.row([self.step.to_string()])?;
        table.close()
    }
}

/// A CSV file that rows are added to.
struct Table {
    path: PathBuf,
    rows: csv::Writer<File>,
}

impl Table {
    /// A file that has rows already must have the same `headings`.
    fn append(path: PathBuf, headings: &[&str]) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.map_err(at(&path))?;
        let length = file.metadata().map_err(at(&path))?.len();
        let first = BufReader::new((&file).take(length)).lines().next();
        let first = first.transpose().map_err(at(&path))?;
        let mut table = Self { path, rows: csv::Writer::from_writer(file) };
        match first {
            _ if headings.is_empty() => {}
            None => table.row(headings)?,
            Some(first) => ensure!(
                first == headings.join(","),
                Invalid,
                "{} is from a dump with other columns",
                table.path.display()
            ),
        }
        Ok(table)
    }

    fn row(&mut self, cells: impl IntoIterator<Item: AsRef<[u8]>>) -> Result {
        self.rows.write_record(cells).map_err(|error| at(&self.path)(error.into()))
    }

    fn close(mut self) -> Result {
        self.rows.flush().map_err(at(&self.path))
    }
}

fn at(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::from(error).context(path.display())
}

fn is_plain(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '-' | '_')
}

pub(super) fn check_net_name(name: &str) -> Result {
    let is_valid = !name.is_empty() && name.chars().all(is_plain);
    ensure!(is_valid, Invalid, "net_name: expected letters, digits, '-' and '_', got '{name}'");
    Ok(())
}

/// `name` with nothing that means something in a path. A long one keeps its end, which is where
/// the names in one scope differ.
fn file_part(name: &str, bytes: usize) -> String {
    let end = &name[name.ceil_char_boundary(name.len().saturating_sub(bytes))..];
    end.chars().map(|character| if is_plain(character) { character } else { '_' }).collect()
}

/// `name` in a form that a spreadsheet does not take for a formula.
fn as_text(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{name}", if is_formula { "'" } else { "" })
}

/// MindSpore's name for a type, such as `Float32` or `UInt8`.
fn type_name(dtype: DType) -> String {
    let name = dtype.to_string();
    let kinds = [("bool", "Bool"), ("bf", "BFloat"), ("f", "Float"), ("i", "Int"), ("u", "UInt")];
    let long = |(short, long)| Some(format!("{long}{}", name.strip_prefix(short)?));
    kinds.into_iter().find_map(long).unwrap_or(name.clone())
}

/// At most `sample` elements of `tensor`, as `f32` if NumPy lacks its type.
fn for_numpy(mut tensor: Tensor, sample: usize) -> Result<Tensor> {
    let dtype = tensor.dtype();
    if let Some(first) = tensor.bytes().get(..sample.saturating_mul(dtype.size()))
        && first.len() < tensor.bytes().len()
    {
        tensor = Tensor::from_bytes(dtype, &[sample], first)?;
    }
    if files::fits_npy(dtype) {
        return Ok(tensor);
    }
    let values: Vec<f32> = tensor.view().to_f64()?.into_iter().map(|value| value as f32).collect();
    Tensor::new(tensor.shape(), &values)
}
