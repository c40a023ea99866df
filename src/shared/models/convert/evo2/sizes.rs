//! The sizes of an Evo2, which only its tensors tell.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};

use super::super::pytorch;
use super::super::recipe::check_layers;
use super::published::Published;

pub const HEAD: usize = 128;
pub const VOCABULARY: usize = 512;
pub const SHORT_TAPS: usize = 7;
pub const MEDIUM_TAPS: usize = 128;
/// Of the models that can be served.
const PUBLISHED_ATTENTION: [usize; 5] = [3, 10, 17, 24, 31];
const PUBLISHED_GROUPS: usize = 256;

pub struct Sizes {
    pub width: usize,
    /// Of the feed-forward network.
    pub inner: usize,
    pub layers: Vec<Layer>,
}

/// All but the first are Hyena layers, by their second filter.
#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    Attention,
    /// Neighbouring channels share their taps, in so many groups.
    Short {
        groups: usize,
    },
    Medium {
        groups: usize,
    },
    Long,
}

impl Sizes {
    /// A published file need not have been fetched yet.
    pub fn of(file: &Path) -> Result<Self> {
        match Published::named(file)? {
            Some(model) if !file.exists() => Ok(Self::of_published(model)),
            _ => Self::read(file),
        }
    }

    fn of_published(model: &Published) -> Self {
        let groups = PUBLISHED_GROUPS;
        let kinds = [Layer::Short { groups }, Layer::Medium { groups }, Layer::Long];
        let hyena_layers = model.layers - PUBLISHED_ATTENTION.len();
        let mut layers = Vec::from_iter(kinds.into_iter().cycle().take(hyena_layers));
        PUBLISHED_ATTENTION.into_iter().for_each(|at| layers.insert(at, Layer::Attention));
        Self { width: model.width, inner: model.inner, layers }
    }

    fn read(file: &Path) -> Result<Self> {
        let tensors = pytorch::tensors(file)?;
        let shape = |name: &str| tensors.get(name).map(|tensor| tensor.shape());
        let Some(&[inner, width]) = shape("blocks.0.mlp.l1.weight") else {
            bail!("it is not an Evo2, the only model that converts from PyTorch's format");
        };
        ensure!(
            width > 0 && width.is_multiple_of(HEAD),
            "it is {width} wide, which is no multiple of its heads' {HEAD}"
        );
        ensure!(inner > 0, "its feed-forward networks are empty");
        let layer = |at: usize| {
            let part = |name: &str| shape(&format!("blocks.{at}.{name}"));
            let are_groups = |groups| width.is_multiple_of(groups);
            Ok(match part("filter.h") {
                None if part("inner_mha_cls.Wqkv.weight").is_some() => Layer::Attention,
                None => Layer::Long,
                Some(&[groups, 1, SHORT_TAPS]) if are_groups(groups) => Layer::Short { groups },
                Some(&[groups, 1, MEDIUM_TAPS]) if are_groups(groups) => Layer::Medium { groups },
                Some(other) => {
                    bail!("blocks.{at}.filter.h has the shape {other:?}, as no Evo2's has")
                }
            })
        };
        let number = |name: &String| name.strip_prefix("blocks.")?.split('.').next()?.parse().ok();
        let last: usize = tensors.keys().filter_map(number).max().context("it has no layers")?;
        check_layers(last.saturating_add(1))?;
        let layers = (0..=last).map(layer).collect::<Result<Vec<_>>>()?;
        let attending = layers.iter().filter(|&&layer| layer == Layer::Attention).count();
        ensure!(
            (1..layers.len()).contains(&attending),
            "an Evo2 has both attention and Hyena layers, and it has only one kind"
        );
        Ok(Self { width, inner, layers })
    }
}
