//! How far apart two predictions are.

use crate::shared::protocol::Token;

/// The standard deviation of the differences between two rows of logits, which is that of their
/// logprobs too. Tokens that a model forbids are left out, and a NaN gives a NaN.
pub fn distance(a: &[f32], b: &[f32]) -> f64 {
    const FORBIDDEN: f32 = -1e9;
    let allowed = a.iter().zip(b).filter(|&(&a, &b)| !(a < FORBIDDEN && b < FORBIDDEN));
    let differences: Vec<_> = allowed.map(|(a, b)| f64::from(a - b)).collect();
    let count = differences.len() as f64;
    let mean = differences.iter().sum::<f64>() / count;
    (differences.iter().map(|one| (one - mean).powi(2)).sum::<f64>() / count).sqrt()
}

/// A distance as a share of the one that wholly wrong KV makes. Models differ a hundredfold in both.
pub fn share_of_wrong(distance: f64, of_wrong_kv: f64) -> f64 {
    /// So little is rounding, even in a model that ignores its context.
    const NOTHING: f64 = 1e-3;
    distance / of_wrong_kv.max(NOTHING)
}

/// Tokens that mean nothing. Those of another `seed` differ.
pub fn nonsense(seed: u64, count: usize, vocab_size: usize) -> Vec<Token> {
    let mut bytes = vec![0; 2 * count];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    let token = |&pair| (usize::from(u16::from_le_bytes(pair)) % vocab_size) as Token;
    bytes.as_chunks().0.iter().map(token).collect()
}
