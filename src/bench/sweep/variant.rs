//! One combination of the settings that a sweep was given lists for.

use std::fmt;

use crate::bench::name;
use crate::shared::protocol::{FlashAttention, KvType};
use crate::shared::report::Cell;

/// A setting is `None` if it is the same throughout the sweep.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Variant {
    pub kv_type: Option<KvType>,
    pub ubatch_size: Option<usize>,
    pub flash_attn: Option<FlashAttention>,
}

impl Variant {
    pub fn combinations(
        kv_types: &[KvType],
        ubatch_sizes: &[usize],
        flash_attns: &[FlashAttention],
    ) -> Vec<Self> {
        fn choices<T: Copy>(list: &[T]) -> Vec<Option<T>> {
            if list.len() > 1 { list.iter().copied().map(Some).collect() } else { vec![None] }
        }
        let mut variants = Vec::new();
        for kv_type in choices(kv_types) {
            for ubatch_size in choices(ubatch_sizes) {
                for flash_attn in choices(flash_attns) {
                    let variant = Self { kv_type, ubatch_size, flash_attn };
                    variants.extend((!variants.contains(&variant)).then_some(variant));
                }
            }
        }
        variants
    }

    /// With the names of their columns.
    pub(super) fn cells(self) -> Vec<(&'static str, Cell)> {
        let cells = [
            ("kv_type", self.kv_type.map(name).map(Cell::Text)),
            ("ubatch_size", self.ubatch_size.map(Cell::count)),
            ("flash_attn", self.flash_attn.map(name).map(Cell::Text)),
        ];
        cells.into_iter().filter_map(|(column, cell)| Some((column, cell?))).collect()
    }
}

/// As the flags that choose it.
impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = [
            self.kv_type.map(|kv_type| format!("--kv-type {}", name(kv_type))),
            self.ubatch_size.map(|size| format!("--ubatch-size {size}")),
            self.flash_attn.map(|choice| format!("--flash-attn {}", name(choice))),
        ];
        f.write_str(&flags.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}
