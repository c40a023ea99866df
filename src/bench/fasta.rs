//! Prompts for a DNA model, cut from the records of a FASTA file.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};

const EXTENSIONS: [&str; 5] = ["fa", "fas", "fasta", "ffn", "fna"];
/// With the letters for bases that are not known for certain.
const BASES: &str = "ACGTUNRYSWKMBDHV";
/// Both kinds of model read six bases as a token, and lose their way on a part of one.
const KMER: usize = 6;

/// Of `length` bases each, or fewer from a short record. `None` if the text is not FASTA, and its
/// name does not say that it is.
pub fn prompts(path: &Path, text: &str, length: usize) -> Result<Option<Vec<String>>> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let records = match records(text) {
        Err(_) if !EXTENSIONS.contains(&&*extension) => return Ok(None),
        records => records.with_context(|| format!("cannot read {} as FASTA", path.display()))?,
    };
    let mut prompts = Vec::new();
    for record in &records {
        let length = length.min(record.len()) / KMER * KMER;
        let starts = (0..record.len().checked_div(length).unwrap_or(0)).map(|at| at * length);
        prompts.extend(starts.map(|start| record[start..start + length].to_owned()));
    }
    // A genome begins and ends with long runs of N.
    prompts.retain(|prompt| prompt.contains(['A', 'C', 'G', 'T']));
    ensure!(!prompts.is_empty(), "{} has no record of {KMER} bases or more", path.display());
    Ok(Some(prompts))
}

/// Those of a reply, without any tags that it has.
pub fn count_bases(reply: &str) -> usize {
    let untagged =
        reply.split('<').map(|part| part.split_once('>').map_or(part, |(_, after)| after));
    untagged.map(|part| part.matches(['A', 'C', 'G', 'T']).count()).sum()
}

/// In capitals, since small letters only mark repeats.
fn records(text: &str) -> Result<Vec<String>> {
    let mut records = Vec::<String>::new();
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (line, number) in lines.map(str::trim).zip(1..) {
        let bases = line
            .chars()
            .filter(|letter| !letter.is_whitespace())
            .map(|letter| letter.to_ascii_uppercase());
        match (line.chars().next(), records.last_mut()) {
            (None | Some(';'), _) => {}
            (Some('>'), _) => records.push(String::new()),
            (Some(_), None) => bail!("line {number} comes before any header, which begins with >"),
            (Some(_), Some(record)) => {
                match bases.clone().find(|&letter| !BASES.contains(letter)) {
                    Some(letter) => bail!("line {number} has `{letter}`, which is no base"),
                    None => record.extend(bases),
                }
            }
        }
    }
    ensure!(records.iter().any(|record| !record.is_empty()), "it has no bases");
    Ok(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_cut_into_whole_kmers_and_other_text_is_left_alone() {
        let cut = |name: &str, text| prompts(Path::new(name), text, 13);
        let text = "; note\n>one\nNNNNNNNNNNNNacgtac\nGGGTTT AA\n\n>two\nTTTTTTTT\n>three\nA";
        assert_eq!(cut("a.txt", text).unwrap().unwrap(), ["ACGTACGGGTTT", "TTTTTT"]);
        assert_eq!(cut("a.fa", ">a\rACGTAC\r>b\r\nTTTTTT").unwrap().unwrap(), ["ACGTAC", "TTTTTT"]);
        assert_eq!(cut("a.md", "> quoted\nand so on").unwrap(), None);
        assert!(format!("{:#}", cut("a.FA", ">p\nMKE").unwrap_err()).contains("line 2 has `E`"));
        assert_eq!(count_bases("ACGTAC<tRNA>GG</dna>"), 8);
    }
}
