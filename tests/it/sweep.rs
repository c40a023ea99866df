//! `serve --bench-ctx` and `bench cache`.

use crate::support::*;

const SWEEP: &str = "serve tiny.gguf --threads 1 --gen-tokens 8 --bench-ctx";

/// As a row's `bandwidth_share` counts them. No time is left in it.
fn bytes_read_for_a_token(report: &Value, row: &Value) -> u64 {
    let bandwidth = number(&report["machine"]["bytes_per_second"]["CPU"]) as f64;
    let figure = |name: &str| row[name].as_f64().unwrap();
    (figure("bandwidth_share") * bandwidth / figure("gen_tps")) as u64
}

#[test]
fn the_csv_has_the_nine_columns_and_prefills_only_what_is_new() {
    for family in Family::MEMORIES {
        let home = Home::of(family);
        let csv = home.run(&format!("{SWEEP} 256:640:256 --format csv --repeat 2"));
        let (header, rows) = csv.split_once('\n').unwrap();
        assert_eq!(
            header,
            "ctx_tokens,prefill_tokens,prefill_tps,gen_tokens,gen_tps,gen_first_ms,\
             gen_steady_tokens,gen_steady_tps,kvcache_bytes"
        );
        let counts =
            |row: &str| [0, 1, 3, 6].map(|at| row.split(',').nth(at).unwrap().parse().unwrap());
        let counts: Vec<[u32; 4]> = rows.lines().map(counts).collect();
        assert_eq!(counts, [[256, 256, 8, 7], [512, 256, 8, 7], [640, 128, 8, 7]], "{family:?}");
        assert!(home.entries().is_empty());
    }
}

#[test]
fn a_frontier_drafts_nothing_from_the_replies_at_earlier_ones() {
    let home = Home::with(&Tiny::thin());
    // Speculation lowers it, since a step reads the weights once for all its tokens.
    let read_at_the_last = |frontiers: &str| {
        let flags = "--threads 1 --gen-tokens 24 --speculate lookup --draft-length 3";
        let report = home.json(&format!("serve tiny.gguf {flags} --bench-ctx {frontiers}"));
        bytes_read_for_a_token(&report, items(&report["rows"]).last().unwrap())
    };
    assert_within(0.001, read_at_the_last("60:100:1"), read_at_the_last("100"));
}

#[test]
fn frontiers_that_are_one_token_apart_each_prefill_that_token() {
    for family in Family::MEMORIES {
        let report = Home::of(family).json(&format!("{SWEEP} 1:300:1"));
        assert!(items(&report["rows"]).iter().all(|row| row["prefill_tokens"] == 1), "{family:?}");
    }
}

#[test]
fn a_tiny_model_sweeps_to_65536_tokens_on_the_predicted_line() {
    // A saved row also holds its position and its owner.
    const ROW_LABEL: u64 = 12;
    let home = Home::with(&Tiny::thin());
    let per_token = number(&home.json("plan tiny.gguf")["kv_bytes_per_token"]);
    let report = home.json(&format!("{SWEEP} 16384:65536:16384"));
    for row in items(&report["rows"]) {
        assert_within(
            0.001,
            number(&row["kvcache_bytes"]),
            number(&row["ctx_tokens"]) * (per_token + ROW_LABEL),
        );
    }
    assert_eq!(report["rows"][3]["ctx_tokens"], 65_536);
    assert_eq!(report["kv_fit"]["bytes_per_token"], 140.0);
}

#[test]
fn the_other_formats_and_the_plot_hold_every_frontier() {
    let home = Home::with(&Tiny::thin());
    assert_eq!(home.run(&format!("{SWEEP} 100,300")).lines().count(), 3);
    let markdown = home.run(&format!("{SWEEP} 100,300 --format md --plot sweep.svg"));
    assert_eq!(markdown.lines().filter(|line| line.matches('|').count() == 10).count(), 4);
    let plot = std::fs::read_to_string(home.path("sweep.svg")).unwrap();
    assert_eq!(plot.matches("<circle").count(), 3 * 2);
}

#[test]
fn a_prompt_file_must_reach_the_last_frontier() {
    let home = Home::with(&Tiny::thin());
    home.write("short.txt", "\u{feff}one\r\ntwo\r\n");
    assert_has(&home.fail(&format!("{SWEEP} 64 --prompt-file short.txt")), "has 8 tokens");
    assert_eq!(
        home.json(&format!("{SWEEP} 8 --prompt-file short.txt"))["rows"][0]["ctx_tokens"],
        8
    );
}

#[test]
fn bench_cache_restores_the_whole_prompt_and_leaves_nothing_behind() {
    let home = Home::of(Family::Hybrid);
    let report = home.json("bench cache tiny.gguf --lengths 100,300 --threads 1");
    let restored: Vec<_> =
        items(&report["rows"]).iter().map(|row| &row["restart_cached_tokens"]).collect();
    assert_eq!(restored, [99, 299]);
    assert_eq!(std::fs::read_dir(home.path("cache")).unwrap().count(), 0);
}

#[test]
fn lists_of_settings_give_one_table_and_one_plot() {
    let home = Home::with(&Tiny::thin());
    let lists = format!("{SWEEP} 100,300 --kv-type f16,Q8_0 --flash-attn on,off --repeat 2");
    let csv = home.run(&format!("{lists} --format csv --plot all.svg"));
    let ends: Vec<_> = csv
        .lines()
        .map(|row| row.splitn(9, ',').last().unwrap().split_once(',').unwrap().1)
        .collect();
    let variants = ["f16,on", "f16,off", "q8_0,on"];
    assert_eq!(ends, [&["kv_type,flash_attn"][..], &variants, &variants].concat());
    let plot = std::fs::read_to_string(home.path("all.svg")).unwrap();
    assert_eq!(plot.matches("<circle").count(), 3 * 3 * 2);
    assert_eq!(plot.matches("--kv-type q8_0 --flash-attn on").count(), 1);

    home.write("all.csv", csv);
    let report = home.json(&format!("{lists} --compare all.csv"));
    let rows = items(&report["rows"]);
    assert!(number(&rows[2]["kvcache_bytes"]) < number(&rows[0]["kvcache_bytes"]) * 2 / 3);
    assert!(
        rows.iter().all(|row| row["gen_ratio"].is_f64()) && report["settings"]["kv_type"].is_null()
    );
    assert_has(&home.fail("plan tiny.gguf --ubatch-size 64,128"), "only `serve --bench-ctx`");
    assert_has(
        &home.fail(&format!("{SWEEP} 8 --kv-type q8_0,q4_0 --flash-attn off")),
        "needs flash attention",
    );
}

#[test]
fn the_share_of_bandwidth_counts_the_weights_and_the_kv() {
    let home = Home::with(&Tiny::thin());
    let report = home.json(&format!("{SWEEP} 100,2100"));
    let [near, far] = [0, 1].map(|at| {
        let row = &report["rows"][at];
        bytes_read_for_a_token(&report, row) - number(&row["kvcache_bytes"])
    });
    assert_within(0.001, far, near);
    assert!((10_000..std::fs::metadata(home.path("tiny.gguf")).unwrap().len()).contains(&near));
}

#[test]
fn saved_sweeps_are_drawn_together_below_their_legend() {
    let home = Home::with(&Tiny::thin());
    home.write(
        "a<b>.json",
        home.run(&format!("{SWEEP} 100,300 --ubatch-size 32,64 --format json")),
    );
    home.write("ds4.csv", "\u{feff}CTX_TOKENS,prefill_tps,gen_tps\r\n100,1,1\r\n");
    home.run("bench plot a<b>.json ds4.csv --plot both.svg");
    let plot = std::fs::read_to_string(home.path("both.svg")).unwrap();
    assert_has(&plot, "a&lt;b&gt;.json --ubatch-size 64");
    let height = |tag: &str| {
        tag.split_once("y=\"").unwrap().1.split('"').next().unwrap().parse::<u32>().unwrap()
    };
    let last_name = plot.split("<text").find(|text| text.contains("ds4.csv")).map(height).unwrap();
    let points: Vec<_> = plot.split("<circle").skip(1).map(height).collect();
    assert!(points.len() == 2 * 3 * 2 + 2 && points.iter().all(|&point| point > last_name + 15));
    assert_has(&home.fail("bench plot tiny.gguf --plot x.svg"), "tiny.gguf");
}

#[test]
fn a_sweep_compares_the_same_however_its_table_was_saved() {
    let home = Home::new();
    let clean =
        "ctx_tokens,prefill_tps,gen_tps,kvcache_bytes\n8,100.5,20.25,1024\n16,90,10.5,2048\n";
    let markdown = "# Mine\n\n| ctx_tokens | prefill_tps | gen_tps | kvcache_bytes |\n|--:|--:|--:|--:|\n\
        | 8 | 100.50 | 20.25 | 1.0 KiB |\n| 16 | 90 | 10.5 | 2.0 KiB |\n\nRun in 2026.\n";
    let plot = |table: &str| {
        home.write("saved.csv", table);
        home.run("bench plot saved.csv --plot plot.svg");
        std::fs::read_to_string(home.path("plot.svg")).unwrap()
    };
    let tables = [
        clean.replace(',', "\t"),
        clean.replace(',', ";").replace('.', ","),
        format!(
            "\u{feff}My card, 2026,,\r\n,,,\r\n{}",
            clean.replace('\n', "\r\n,,,\r\n\r\n").to_uppercase()
        ),
        markdown.into(),
    ];
    tables.iter().for_each(|table| assert!(plot(table) == plot(clean), "{table}"));
}

#[test]
fn a_bad_cell_is_named_by_its_line_and_column() {
    let home = Home::new();
    for cell in ["fast", "-1", ""] {
        home.write(
            "saved.csv",
            format!("A title\n\nctx_tokens,prefill_tps,gen_tps\n8,100,20\n16,90,{cell}\n"),
        );
        let error = home.fail("bench plot saved.csv --plot plot.svg");
        assert_has(&error, &format!("line 5 has `{cell}` in the column gen_tps"));
    }
}
