//! One session's side of the GPU: its streams, its graphs and its copies.
#![expect(unsafe_code, reason = "passes on the engine's promises about addresses")]

mod faults;
mod graph;
mod issue;
mod sink;
mod staging;

use std::sync::{Arc, Mutex};

use stepwell_components::accelerator::{Accelerator, Delivery, DeviceBuffer, Launched, Pending};
use stepwell_components::accelerator::{RawStream, Recorder, Span, Submission};
use stepwell_components::{Buffer, Result, Tensor};

use self::faults::Faults;
use self::issue::Issuer;
use self::sink::Sink;
use self::staging::Staging;
use crate::commands::Writer;
use crate::driver::{Event, Stream};
use crate::gpu::{Gpu, lock};

pub(crate) struct Session {
    state: Mutex<State>,
    stream: Arc<Stream>,
    gpu: Arc<Gpu>,
}

struct State {
    sink: Sink,
    issuer: Issuer,
    writer: Writer,
    staging: Staging,
    faults: Faults,
    clock: [Event; 2],
    pending: Pending,
}

impl State {
    /// Notes that the stream has been waited for, and reports what its kernels found.
    fn settle(&mut self) -> Result {
        if let Some((kernel, error)) = self.faults.first() {
            return Err(self.writer.blame(kernel, error));
        }
        self.pending = Pending::Nothing;
        Ok(())
    }

    fn add_pending(&mut self, checks: bool) {
        self.pending = self.pending.max(if checks { Pending::Checks } else { Pending::Work });
    }
}

impl Session {
    pub(crate) fn open(gpu: &Arc<Gpu>, stream: Option<RawStream>) -> Result<Self> {
        let context = &gpu.context;
        context.enter(|| {
            let stream = match stream {
                Some(stream) => Stream::borrowed(context, stream),
                None => Stream::new(context)?,
            };
            let faults = Faults::new(context)?;
            let state = State {
                sink: Sink::new(context)?,
                issuer: Issuer::new(context)?,
                writer: Writer::new(faults.pointer()),
                staging: Staging::new(context)?,
                faults,
                clock: [Event::timed(context)?, Event::timed(context)?],
                pending: Pending::Nothing,
            };
            Ok(Self { state: Mutex::new(state), stream: Arc::new(stream), gpu: Arc::clone(gpu) })
        })
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.gpu.context.enter(|| work(&mut lock(&self.state)))
    }

    fn submit(&self, state: &mut State, submission: Submission<'_>) -> Result<Launched> {
        let State { sink, issuer, writer, clock: [start, end], .. } = state;
        if !submission.is_timed {
            let is_replayed = sink.submit(submission.key, writer, issuer, &self.stream)?;
            return Ok(Launched { is_replayed, elapsed: None });
        }
        issuer.prepare(writer)?;
        self.stream.mark(start)?;
        issuer.issue(writer, &self.stream, &mut |_| Ok(()))?;
        self.stream.mark(end)?;
        end.wait()?;
        let elapsed = Some(end.since(start)?);
        state.settle().map(|()| Launched { is_replayed: false, elapsed })
    }
}

impl Accelerator for Session {
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceBuffer>> {
        Ok(Arc::new(self.gpu.context.enter(|| self.stream.allocate(bytes))?))
    }

    fn constant(&self, tensor: &Arc<Tensor>) -> Result<Arc<dyn DeviceBuffer>> {
        self.gpu.context.enter(|| self.gpu.constant(tensor))
    }

    unsafe fn upload(&self, from: &[u8], to: u64) -> Result {
        self.with_state(|state| {
            state.add_pending(false);
            // SAFETY: the caller promises the same.
            unsafe { state.staging.upload(&self.stream, from, to) }
        })
    }

    unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result {
        self.with_state(|state| {
            // SAFETY: the caller promises the same.
            unsafe { state.staging.download(&self.stream, from, to)? };
            state.settle()
        })
    }

    /// The stream only copies within the device. Whoever waits pays for the way to the host.
    unsafe fn snapshot(&self, from: Span) -> Result<Delivery> {
        let gpu = Arc::clone(&self.gpu);
        let (copy, made) = gpu.context.enter(|| {
            // SAFETY: the caller promises the same.
            let (copy, made) = (unsafe { self.stream.duplicate(from)? }, Event::new(&gpu.context)?);
            self.stream.mark(&made).map(|()| (copy, made))
        })?;
        Ok(Box::new(move || {
            let mut bytes = Buffer::zeroed(from.bytes)?;
            gpu.context.enter(|| {
                made.wait()?;
                // SAFETY: the copy has that many bytes.
                unsafe { gpu.copies.download(copy.span().pointer, &mut bytes) }
            })?;
            Ok(bytes)
        }))
    }

    unsafe fn launch(
        &self,
        submission: Submission<'_>,
        record: &mut dyn FnMut(&mut dyn Recorder) -> Result,
    ) -> Result<Launched> {
        self.with_state(|state| {
            if let Some(key) = submission.key.filter(|_| !submission.is_timed)
                && let Some(checks) = state.sink.replay(key, &self.stream)?
            {
                state.add_pending(checks);
                return Ok(Launched { is_replayed: true, elapsed: None });
            }
            state.writer.rewrite(&self.gpu, record)?;
            state.add_pending(state.writer.commands.checks);
            self.submit(state, submission)
        })
    }

    fn pending(&self) -> Pending {
        lock(&self.state).pending
    }

    fn wait(&self) -> Result {
        if self.pending() == Pending::Nothing {
            return Ok(());
        }
        self.with_state(|state| self.stream.wait().and_then(|()| state.settle()))
    }

    fn recover(&self) {
        // If the device itself has failed, so will the next call.
        let _ = self.with_state(|state| {
            self.stream.wait()?;
            state.issuer.wait()?;
            state.faults.clear();
            state.settle()
        });
    }

    fn stream(&self) -> RawStream {
        self.stream.handle()
    }
}
