//! Reads MindSpore's dump JSON. Keys that only concern its other devices are passed over.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Dump, EVERY_STEP, Statistic, Trigger};
use crate::world::Side;
use crate::{Error, Result, bail, ensure, error};

#[derive(Deserialize)]
struct Config {
    common_dump_settings: Common,
    #[serde(default)]
    e2e_dump_settings: Sampling,
}

#[derive(Deserialize)]
struct Common {
    dump_mode: u8,
    #[serde(default)]
    path: PathBuf,
    net_name: String,
    iteration: String,
    input_output: u8,
    #[serde(default)]
    kernels: Vec<String>,
    #[serde(default)]
    saved_data: SavedData,
    #[serde(default)]
    op_debug_mode: u8,
    #[serde(default)]
    overflow_number: usize,
    statistic_category: Option<Vec<Statistic>>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SavedData {
    #[default]
    Tensor,
    Statistic,
    Full,
}

#[derive(Default, Deserialize)]
struct Sampling {
    #[serde(default)]
    sample_mode: u8,
    sample_num: Option<usize>,
}

impl Dump {
    /// Reads the JSON file that configures MindSpore's dump, in UTF-8, or UTF-16 with its mark.
    pub fn from_config(path: impl AsRef<Path>) -> Result<Self> {
        let read = || {
            let bytes = std::fs::read(&path)?;
            let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
            ensure!(!is_malformed, Format, "the file is not in UTF-8 or UTF-16");
            let mut json = serde_json::Deserializer::from_str(&text);
            let config: Config = serde_path_to_error::deserialize(&mut json)
                .map_err(|error| error!(Format, "{error}"))?;
            json.end().map_err(|error| error!(Format, "{error}"))?;
            config.into_dump()
        };
        read().map_err(|error: Error| error.context(path.as_ref().display()))
    }
}

impl Config {
    fn into_dump(self) -> Result<Dump> {
        let Self { common_dump_settings: common, e2e_dump_settings: sampling } = self;
        let nodes = match common.dump_mode {
            0 => Vec::new(),
            1 if common.kernels.is_empty() => {
                bail!(Invalid, "dump_mode is 1, but kernels is empty")
            }
            1 => common.kernels.iter().map(|text| text.parse()).collect::<Result<_>>()?,
            2 => bail!(Unsupported, "dump_mode 2 is not supported: list the nodes in kernels"),
            mode => bail!(Invalid, "dump_mode: expected 0 or 1, got {mode}"),
        };
        let sides = match common.input_output {
            0 => vec![Side::Input, Side::Output],
            1 => vec![Side::Input],
            2 => vec![Side::Output],
            choice => bail!(Invalid, "input_output: expected 0, 1 or 2, got {choice}"),
        };
        let trigger = match (common.op_debug_mode, common.overflow_number) {
            (0, _) => Trigger::Always,
            (1..=3, 0) => Trigger::Overflow { limit: usize::MAX },
            (1..=3, limit) => Trigger::Overflow { limit },
            (4, _) => Trigger::Failure,
            (mode, _) => bail!(Invalid, "op_debug_mode: expected 0 to 4, got {mode}"),
        };
        let sample = match sampling.sample_mode {
            0 => usize::MAX,
            1 => sampling.sample_num.unwrap_or(100),
            mode => bail!(Invalid, "sample_mode: expected 0 or 1, got {mode}"),
        };
        let statistics = match common.statistic_category {
            _ if common.saved_data == SavedData::Tensor => Vec::new(),
            Some(columns) if !columns.is_empty() => columns,
            _ => vec![Statistic::Max, Statistic::Min, Statistic::L2Norm],
        };
        super::writer::check_net_name(&common.net_name)?;
        Ok(Dump {
            folder: folder(common.path)?,
            net_name: common.net_name,
            parameters: nodes.is_empty() && trigger == Trigger::Always,
            nodes,
            steps: Dump::parse_steps(&common.iteration)
                .map_err(|error| error.context("iteration"))?,
            sides,
            tensors: common.saved_data != SavedData::Statistic,
            sample,
            statistics,
            trigger,
        })
    }
}

fn folder(path: PathBuf) -> Result<PathBuf> {
    const VARIABLE: &str = "MS_DIAGNOSTIC_DATA_PATH";
    if !path.as_os_str().is_empty() {
        return Ok(path);
    }
    let parent = std::env::var_os(VARIABLE);
    let parent = parent.ok_or_else(|| error!(Invalid, "neither path nor {VARIABLE} is set"))?;
    Ok(Path::new(&parent).join("debug_dump"))
}

impl Dump {
    /// Reads `all`, or numbers and inclusive ranges joined by `|`, such as `0|5-8`.
    pub fn parse_steps(text: &str) -> Result<Vec<RangeInclusive<u64>>> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(vec![EVERY_STEP]);
        }
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|range| !range.is_empty())
        };
        let ranges: Option<_> = text.split('|').map(range).collect();
        ranges.ok_or_else(|| error!(Invalid, "expected 'all' or steps like '0|5-8', got '{text}'"))
    }
}
