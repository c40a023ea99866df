//! The simulated card of modules/simulated: its module, its controls and its counts.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::{Home, Value, items, number};

/// The module's path. The first test to ask compiles it, and the others wait.
pub static MODULE: LazyLock<String> = LazyLock::new(|| {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/simulated");
    let lock = File::create(format!("{folder}.lock")).unwrap();
    lock.lock().unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/modules/build");
    let built = Command::new(script).args(["simulated", folder]).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    String::from_utf8(built.stdout).unwrap().trim().to_owned()
});

/// The fields of modules/simulated/panel.h, in its order.
#[derive(Clone, Copy)]
pub enum Panel {
    NeighbourBytes,
    AllocationsToGrant,
    AllocationsToRefuse,
    ReturnsNan,
    Allocations,
    Refusals,
    AllocatedBytes,
    KernelsLoaded,
    Uploads,
    UploadBytes,
    Downloads,
    DownloadBytes,
    StateUploads,
    StateUploadBytes,
    StateDownloads,
    StateDownloadBytes,
    InnerCopies,
    InnerCopyBytes,
    PeakBytes,
    AttendedCells,
    Fails,
    BufferBytes,
    PeakScratchBytes,
    Pinnings,
    PinningsBetweenSteps,
    BlockingStateCopies,
    NewGraphs,
    DownloadDelayMs,
    GraphsUntilTheft,
    MostPinnedBytes,
    PageableWeightUploads,
    ExpertDelayMs,
    BusyNs,
    Hurries,
}

/// One card, which every process of a home shares.
pub struct Card(File);

impl Card {
    pub(super) fn open(panel: PathBuf) -> Self {
        let mut options = File::options();
        Self(options.read(true).write(true).create(true).truncate(false).open(panel).unwrap())
    }

    pub fn get(&self, field: Panel) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, 8 * field as u64).unwrap();
        u64::from_ne_bytes(bytes)
    }

    pub fn set(&self, field: Panel, value: u64) {
        self.0.write_all_at(&value.to_ne_bytes(), 8 * field as u64).unwrap();
    }

    /// Grants the next `granted` allocations, and refuses the `refused` after them.
    pub fn refuse(&self, granted: u64, refused: u64) {
        self.set(Panel::AllocationsToGrant, granted);
        self.set(Panel::AllocationsToRefuse, refused);
    }

    /// How much each of `fields` rises while `act` runs.
    pub fn count<const N: usize>(&self, fields: [Panel; N], act: impl FnOnce()) -> [u64; N] {
        let before = fields.map(|field| self.get(field));
        act();
        std::array::from_fn(|at| self.get(fields[at]) - before[at])
    }
}

impl Home {
    /// Each card holds what the ledger says, which is what was planned. ggml lays its compute buffer
    /// out anew when a step's graph changes, which can differ by one set of activations, or by
    /// the four that several cards keep so as to work at the same time.
    #[track_caller]
    pub fn assert_cards_hold(&self, plan: &Value, ledger: &Value, ubatch_size: u64) {
        let sets = if items(&plan["devices"]).len() > 2 { 4 } else { 1 };
        let activation_bytes = sets * ubatch_size * 128 * 4;
        for (at, planned) in items(&plan["devices"])[1..].iter().enumerate() {
            let held = &ledger["devices"][1 + at];
            let card = self.card(at);
            let parts = ["weights_bytes", "kv_bytes", "draft_bytes", "compute_bytes"];
            let [actual, expected] = [held, planned].map(|on| parts.map(|part| number(&on[part])));
            let buffers = actual.iter().sum::<u64>()
                + number(&held["reserve_bytes"])
                + number(&held["expert_cache_bytes"]);
            assert_eq!(card.get(Panel::BufferBytes), buffers, "{held}");
            assert_eq!(card.get(Panel::Refusals), 0);
            assert!(actual[0] > 0, "{held}");
            assert_eq!(actual[..3], expected[..3], "{held} is not {planned}");
            assert!(actual[3].abs_diff(expected[3]) <= activation_bytes, "{held} is not {planned}");
        }
    }
}
