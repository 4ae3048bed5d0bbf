//! A device that runs its kernels on a thread of its own, and only knows `MatMul` of matrices.
//! The engine runs the rest of the model on the CPU, and copies tensors between the two.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use stepwell::extend::{Buffer, DeviceRuntime, GraphId, Job, KernelMod, KernelRequest};
use stepwell::extend::{PreparedWeights, Queue, Resize, SerialStream, Stream};
use stepwell::world::{Name, Op, Segment};
use stepwell::{DType, Engine, Result, SessionOptions, Tensor, ensure, error, ops};

struct Coprocessor;

impl DeviceRuntime for Coprocessor {
    fn describe(&self) -> String {
        "a thread that multiplies matrices".into()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::zeroed(bytes)
    }

    fn stream(&self, _threads: Option<usize>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(SerialStream))
    }

    fn queue(&self) -> Result<Option<Box<dyn Queue>>> {
        let (sender, commands) = channel::<Command>();
        std::thread::Builder::new().spawn(|| commands.into_iter().for_each(|command| command()))?;
        Ok(Some(Box::new(Commands(sender))))
    }

    fn weights(&self, _: GraphId) -> Arc<PreparedWeights> {
        Arc::default()
    }

    fn clear_graph(&self, _: GraphId) {}
}

type Command = Box<dyn FnOnce() + Send>;

struct Commands(Sender<Command>);

impl Commands {
    fn send(&self, command: impl FnOnce() + Send + 'static) -> Result {
        self.0.send(Box::new(command)).map_err(|_| error!(Device, "the coprocessor has stopped"))
    }
}

impl Queue for Commands {
    fn submit(&self, job: Job) -> Result {
        self.send(|| job.run())
    }

    fn sync(&self) -> Result {
        let (signal, reached) = channel();
        self.send(move || _ = signal.send(()))?;
        reached.recv().map_err(|error| error!(Device, "{error}"))
    }
}

/// An `Unsupported` error here sends the node to the CPU.
fn product(_: &ops::MatMul, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let by_matrix = request.constants[1].is_some_and(|weights| weights.shape().len() == 2);
    ensure!(by_matrix && request.dtypes[0] == DType::F32, Unsupported, "it takes f32 weights");
    Ok(KernelMod::from_fn(resize_product))
}

fn resize_product(resize: &mut Resize<'_>) -> Result {
    let (inner, columns) = (resize.input(1).shape[0], resize.input(1).shape[1]);
    resize.launch(move |io| {
        let (a, b) = (io.input::<f32>(0), io.input::<f32>(1));
        for (index, result) in io.output::<f32>().iter_mut().enumerate() {
            let (row, column) = (index / columns, index % columns);
            *result = (0..inner).map(|k| a[row * inner + k] * b[k * columns + column]).sum();
        }
        Ok(())
    })
}

fn main() -> Result {
    let mut engine = Engine::new();
    engine.runtimes().register("coprocessor", |_id| Ok(Coprocessor))?;
    engine.backend("coprocessor").add_kernel(product);

    let model = engine.load_bytes(include_bytes!("tiny.onnx"))?;
    let features = Tensor::new(&[1, 4], &[1f32, -2.0, 0.5, 3.0])?;
    let state = Tensor::zeros(DType::F32, &[1, 8])?;
    for device in ["cpu", "coprocessor"] {
        let options = SessionOptions { device: device.parse()?, ..SessionOptions::default() };
        let mut session = model.session_with(options)?;
        let outputs = session.run([("features", features.view()), ("state", state.view())])?;
        println!("{device}: {:.4?}", outputs.get("probabilities")?.as_slice::<f32>()?);

        let world = session.world()?;
        let mut kernels = world.query::<(&Op, &Name)>();
        for segment in world.query::<&Segment>().iter(world) {
            let launched = kernels.iter_many(world, segment.launches()).flatten();
            let list: Vec<_> = launched.map(|(op, name)| format!("{} {name}", op.name())).collect();
            println!("  {:?}: {}", segment.site(), list.join(", "));
        }
    }
    Ok(())
}
