//! Where each node runs, and with which kernel.
//!
//! A launched node runs on the session's device if that has a kernel for it, and else on the host.

use std::sync::Arc;

use stepwell_components::entities::Rate;
use stepwell_components::kernel::KernelMod;
use stepwell_components::op::Op;
use stepwell_components::program::Site;
use stepwell_components::{DType, Error, ErrorKind, Result, Tensor, bail};

use crate::ops::{Append, Export, is_loop};
use crate::{Graph, Node, Target, ValueId};

/// The most unsupported nodes that an error names.
const LISTED: usize = 20;

/// What a graph is lowered for.
#[derive(Clone, Copy)]
pub struct Targets<'a> {
    /// The CPU, which evaluates per-shape kernels.
    pub host: Target<'a>,
    /// The session's device, unless that is the host.
    pub device: Option<Target<'a>>,
}

impl Targets<'_> {
    /// The device's kernel for `op` if `site` is the device and it has one, or else the host's.
    fn kernel<'t>(
        &self,
        site: Site,
        op: &Op,
        inputs: impl Iterator<Item = (DType, Option<&'t Arc<Tensor>>)> + Clone,
    ) -> Result<(Site, KernelMod)> {
        if let (Site::Device, Some(device)) = (site, self.device) {
            match device.kernel(op, inputs.clone()) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                found => return Ok((Site::Device, found?)),
            }
        }
        Ok((Site::Host, self.host.kernel(op, inputs)?))
    }

    /// The kernel of one of the copies that lowering adds. The host can address all memory, so
    /// its kernel serves a device that has none.
    pub(super) fn copy(&self, site: Site, op: &Op, dtype: DType) -> Result<KernelMod> {
        Ok(self.kernel(site, op, [(dtype, None)].into_iter())?.1)
    }

    /// Whether the kernels at `site` can use any slot, as opposed to their arena alone.
    pub(super) fn reaches_slots(&self, site: Site) -> bool {
        site == Site::Host || self.device.is_some_and(|device| device.backend.is_accelerator)
    }

    /// The site that most kernels are expected at.
    pub(super) fn main_site(&self) -> Site {
        if self.device.is_some() { Site::Device } else { Site::Host }
    }
}

/// How one node runs.
pub(super) struct Placed {
    pub rate: Rate,
    /// The site of its segment.
    pub site: Site,
    pub kernel: KernelMod,
}

/// Places each node. Those that no target has a kernel for are reported all at once.
pub(super) fn assign(graph: &Graph, rates: &[Rate], targets: Targets<'_>) -> Result<Vec<Placed>> {
    let absent = KernelMod::from_fn(|_| bail!(Invalid, "the node has no kernel"));
    let origin = |value: &crate::ValueInfo| match value.constant {
        Some(_) => Site::Host,
        None => targets.main_site(),
    };
    let mut sites: Vec<Site> = graph.values.iter().map(origin).collect();
    let mut place = |node: &Node, rate| {
        let describe = |&input: &ValueId| (graph.value(input).dtype, graph.constant(input));
        let select = |site| targets.kernel(site, &node.op, node.inputs.iter().map(describe));
        // What is not launched joins the main site's segments, so that it does not cut them.
        let (site, kernel) = match rate {
            _ if rate == Rate::ShapeOnly || is_loop(&node.op) => {
                (targets.main_site(), absent.clone())
            }
            Rate::PerShape => (targets.main_site(), select(Site::Host)?.1),
            _ if node.op.is::<Export>() || node.op.is::<Append>() => {
                let source = sites[node.inputs[0].index()];
                select(if targets.reaches_slots(source) { source } else { Site::Host })?
            }
            _ => select(Site::Device)?,
        };
        node.outputs.iter().for_each(|output| sites[output.index()] = site);
        Ok::<_, Error>(Placed { rate, site, kernel })
    };
    let (mut placed, mut unsupported) = (Vec::with_capacity(rates.len()), Vec::new());
    for (node, &rate) in graph.nodes.iter().zip(rates) {
        match place(node, rate).map_err(|error| node.origin.blame(error)) {
            Err(error) if error.kind() == ErrorKind::Unsupported => unsupported.push(error),
            result => placed.push(result?),
        }
    }
    if unsupported.len() <= 1 {
        return unsupported.pop().map_or(Ok(placed), Err);
    }
    let list: Vec<String> = unsupported.iter().take(LISTED).map(Error::to_string).collect();
    bail!(Unsupported, "{} nodes are unsupported:\n  {}", unsupported.len(), list.join("\n  "))
}
