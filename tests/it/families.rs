//! GPT-2, CodeGen, OPT and the DNA models, against what transformers computes for them.

use crate::smollm2::pulled;
use crate::support::checkpoints::FAMILIES;
use crate::support::*;

const DECODERS: [&str; 5] = ["gpt2", "codegen", "opt", "carbon", "generator"];

fn tokens(server: &Server, text: &str) -> Vec<u64> {
    items(&server.post("/tokenize", &json!({"prompt": text}))["tokens"])
        .iter()
        .map(number)
        .collect()
}

/// Its place among the k-mers, which count in the order A, T, C, G.
fn kmer(bases: &str) -> u64 {
    bases.chars().fold(0, |index, base| 4 * index + "ATCG".find(base).unwrap() as u64)
}

#[test]
fn gpt2_gives_the_logprobs_of_transformers() {
    let home = Home::new();
    let model = pulled("openai-community/gpt2:f16");
    assert_scores_as(&Server::start(&home, &model), &FAMILIES["real"]["gpt2"].to_string(), 0.02);
    assert_has(&home.fail(&format!("plan {model} --ctx-size 1025")), "1024 positions");
}

#[test]
fn each_tiny_family_gives_the_logprobs_of_transformers_and_drafts_for_itself() {
    for family in DECODERS {
        let home = Home::new();
        let reference = &FAMILIES["tiny"][family];
        let plain = Server::start(&home, &format!("{} --speculate off", home.converted(family)));
        assert_scores_as(&plain, &reference.to_string(), 0.02);

        let drafted = Server::start(
            &home,
            &format!("{family}:f16 --draft {family}:q8_0 --speculate draft --draft-length 3"),
        );
        let request = with(
            greedy(24),
            json!({"prompt": reference["token_ids"], "ignore_eos": true, "logprobs": null, "logit_bias": null}),
        );
        let [expected, actual] =
            [&plain, &drafted].map(|server| server.post(COMPLETIONS, &request));
        assert_eq!(actual["choices"], expected["choices"], "{family}");
        assert!(number(&drafted.latest_usage()["draft_tokens_accepted"]) > 5, "{family}");
    }
}

#[test]
fn opt_reads_its_older_tokenizer_files_and_opens_a_text_with_its_end_token() {
    let home = Home::new();
    let server = Server::start(&home, &home.converted("opt"));
    assert_eq!(
        tokens(&server, "aQZ"),
        [vocab::END, vocab::token(b'a'), vocab::SIZE - 1].map(|id| id as u64)
    );
}

#[test]
fn carbon_fills_a_short_kmer_with_a_and_reads_either_case() {
    let home = Home::new();
    let server = Server::start(&home, &home.converted("carbon"));
    let [open, close, unknown] = [0, 1, 2].map(|at| vocab::SIZE as u64 + at);
    let of = |bases| unknown + 1 + kmer(bases);
    let letter = |byte| vocab::token(byte) as u64;
    let cases = [
        ("<dna>ACGTACGG", vec![open, of("ACGTAC"), of("GGAAAA")]),
        ("<dna>acgTacACNTAC</dna>", vec![open, of("ACGTAC"), unknown, close]),
        (
            "x<dna> CCCCCCN\n</dna>A",
            vec![letter(b'x'), open, of("CCCCCC"), unknown, close, letter(b'A')],
        ),
        ("TTTTTT</dna>", vec![of("TTTTTT"), close]),
    ];
    for (text, expected) in cases {
        assert_eq!(tokens(&server, text), expected, "{text}");
    }
    let text = server.post("/detokenize", &json!({"tokens": [open, of("CCCCCC"), close]}));
    assert_eq!(text["prompt"], "<dna>CCCCCC</dna>");
}

#[test]
fn generator_knows_only_whole_kmers_of_capitals() {
    let home = Home::new();
    let server = Server::start(&home, &home.converted("generator"));
    let of = |bases| 32 + kmer(bases);
    let cases = [
        ("ACGTACGG", vec![1, of("ACGTAC"), 0]),
        ("ACNTACGGGGGG", vec![1, 0, of("GGGGGG")]),
        ("acgTTTTTT", vec![1, 0, 0, 0, of("TTTTTT")]),
        ("<bog>AC<+>AAAAAA</s>", vec![1, 5, 0, 9, of("AAAAAA"), 2]),
    ];
    for (text, expected) in cases {
        assert_eq!(tokens(&server, text), expected, "{text}");
    }
    // A long repeat that is continued keeps its frame.
    let repeat = "A".repeat(6002);
    tokens(&server, &repeat);
    assert_eq!(tokens(&server, &format!("{repeat}CCCC"))[1000..], [of("AAAAAA"), of("AACCCC")]);
}

#[test]
fn bench_concurrency_gives_dna_models_parts_of_a_fasta_file_and_counts_bases() {
    let home = Home::new();
    let models = ["generator", "carbon"].map(|family| home.converted(family)).join(" ");
    home.write("genes.fa", format!("\u{feff}>one\r\n{}\r\n>two\r\nACGTAC\r\n", "acgtt".repeat(30)));
    let flags =
        "--prompt-file genes.fa --bases 64 --levels 2 --gen-tokens 8 --repeat 1 --threads 1";
    let report = home.json(&format!("bench concurrency {models} {flags}"));
    let per_token = |at: usize, key: &str| {
        let row = &report["rows"][at];
        (8.0 * row[key].as_f64().unwrap() / row["tokens_per_s"].as_f64().unwrap()).round()
    };
    // Ten k-mers follow GENERator's `<s>`, and Carbon's `<dna>`.
    assert_eq!([0, 1].map(|at| per_token(at, "prompt_tokens_per_s")), [11.0; 2]);
    assert_eq!(per_token(0, "base_pairs_per_s"), 48.0);
}

#[test]
fn what_would_come_out_wrong_is_refused() {
    let cases = [
        ("opt", json!({"do_layer_norm_before": false}), "do_layer_norm_before"),
        ("opt", json!({"word_embed_proj_dim": 32}), "word_embed_proj_dim"),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": true}), "inverse_layer"),
        ("codegen", json!({"rotary_dim": 18}), "rotary_dim"),
        ("t5", json!({"feed_forward_proj": "gated-silu"}), "gated-silu"),
        ("carbon", json!({"vocab_size": 300}), "no room"),
        ("gpt2", json!({"model_type": "stripedhyena2"}), "published .pt file"),
    ];
    for (family, change, cause) in cases {
        let home = Home::new();
        home.write_checkpoint(family);
        let config = with(FAMILIES["tiny"][family]["config"].clone(), change);
        home.write(&format!("{family}/config.json"), config.to_string());
        assert_has(&home.fail(&format!("pull {family}")), cause);
    }
}
