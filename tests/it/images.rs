//! Images, on tiny models of both kinds of projector and on SmolVLM.

use std::io::Cursor;

use base64::prelude::*;
use image::{ImageEncoder, ImageFormat, Rgb, RgbImage};

use crate::smollm2::pulled;
use crate::support::card::Panel;
use crate::support::companions::{Sight, write_projector};
use crate::support::hub::Hub;
use crate::support::*;

on_each_machine!(an_image_is_cached_by_its_content_and_answered_as_llama_cpp_does);

pub fn shades(width: u32, height: u32, blue: u8) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        Rgb([(x * 255 / width) as u8, (y * 255 / height) as u8, blue])
    })
}

pub fn saved(image: &RgbImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

pub fn png(blue: u8) -> Vec<u8> {
    saved(&shades(192, 128, blue), ImageFormat::Png)
}

pub fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

pub fn about(urls: &[String], question: &str) -> Value {
    let images = urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
    let content: Value = images.chain([json!({"type": "text", "text": question})]).collect();
    with(greedy(12), json!({"messages": [{"role": "user", "content": content}]}))
}

fn seeing(machine: Machine, model: &Tiny, sight: Sight) -> Home {
    let home = machine.with(model);
    write_projector(model, sight, &home.path("mmproj.gguf"));
    home
}

fn plain() -> (Home, Server) {
    let home = seeing(Machine::Cpu, &Tiny::of(Family::Plain), Sight::Gemma);
    let server = home.serve_capped("tiny.gguf --mmproj mmproj.gguf");
    (home, server)
}

/// The reference is llama-server b9222's, for the same files and request, up to any near tie.
fn an_image_is_cached_by_its_content_and_answered_as_llama_cpp_does(machine: Machine) {
    let reference: Value = serde_json::from_str(include_str!("../data/tiny-images.json")).unwrap();
    let models = [
        (Tiny::of(Family::Window), Sight::Gemma),
        (Tiny { architecture: "qwen2vl", ..Tiny::of(Family::Plain) }, Sight::Qwen),
        (Tiny::of(Family::Delta), Sight::Qwen),
    ];
    for (model, sight) in models {
        let home = seeing(machine, &model, sight);
        let serve = || home.serve("--mmproj mmproj.gguf --ubatch-size 200");
        let request = |blue| about(&[url(&png(0)), url(&png(blue))], &letters(0, 40));
        let server = serve();
        let [first, other, text] =
            &at_once([request(100), request(200), chat(&["", "a"], 40)], |request| {
                server.post(CHAT, &request)
            })[..]
        else {
            unreachable!()
        };
        server.assert_equivalent(text, &cold(&server, &chat(&["", "a"], 40)));
        let logprobs = |reply: &Value| {
            items(&reply["choices"][0]["logprobs"]["content"])
                .iter()
                .map(|token| token["logprob"].as_f64().unwrap())
                .collect::<Vec<_>>()
        };
        for (actual, expected) in
            logprobs(first).into_iter().zip(items(&reference[model.architecture]))
        {
            assert!(
                (actual - expected.as_f64().unwrap()).abs() < TOLERANCE,
                "{}: {actual} is not {expected}",
                model.architecture
            );
        }
        assert_ne!(logprobs(first), logprobs(other));
        server.stop();

        let server = serve();
        let again = server.post(CHAT, &request(100));
        assert!(cached(&again) + 12 > prompt_tokens(first));
        part_only_at_a_tie(TOLERANCE, &again, first);
        let changed = server.post(CHAT, &request(50));
        assert!(cached(&changed) < prompt_tokens(first) - 56);
        part_only_at_a_tie(TOLERANCE, &changed, &cold(&server, &request(50)));
    }
}

#[test]
fn every_dialect_and_run_send_the_same_image() {
    let (home, server) = plain();
    let file = png(0);
    let data = BASE64_STANDARD.encode(&file);
    let url = url(&file);
    let length =
        prompt_tokens(&server.post(
            CHAT,
            &with(about(std::slice::from_ref(&url), "a"), json!({"repeat_penalty": 1.1})),
        ));
    let block = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}});
    let parts =
        json!([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "a"}]);
    let requests = [
        (
            "/v1/messages",
            json!({"max_tokens": 1, "messages": [{"role": "user", "content": [block, {"type": "text", "text": "a"}]}]}),
        ),
        (
            "/v1/responses",
            json!({"max_output_tokens": 1, "input": [{"role": "user", "content": parts}]}),
        ),
        (
            "/api/chat",
            json!({"num_predict": 1, "stream": false, "messages": [{"role": "user", "content": "a", "images": [data]}]}),
        ),
        (
            "/api/generate",
            json!({"num_predict": 1, "stream": false, "prompt": "a", "images": [data]}),
        ),
    ];
    requests.iter().for_each(|(route, request)| _ = server.post(route, request));
    home.write("picture.png", &file);
    home.command("run tiny.gguf a --image picture.png --max-tokens 1").output().unwrap();
    let activity = server.get("/activity");
    let reused: Vec<_> = items(&activity["requests"])
        .iter()
        .map(|request| number(&request["usage"]["cached_tokens"]))
        .collect();
    assert_eq!(reused, [length - 1, length - 1, length - 1, length - 1, length - 1, 0]);

    let call = json!({"type": "tool_use", "id": "1", "name": "look", "input": {}});
    let result = |content| json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]});
    let count = |content| {
        let messages =
            json!([say("user", "a"), {"role": "assistant", "content": [call]}, result(content)]);
        number(
            &server.post("/v1/messages/count_tokens", &json!({"messages": messages}))["input_tokens"],
        )
    };
    assert_eq!(
        count(json!([block, block])) - count(json!([block])),
        length - prompt_tokens(&server.post(CHAT, &about(&[], "a")))
    );
}

#[test]
fn a_photo_is_turned_upright_and_each_format_is_read() {
    let quarters = |x, y| Rgb([if x < 32 { 255 } else { 0 }, if y < 16 { 255 } else { 0 }, 0]);
    let (_home, server) = plain();
    let upright = RgbImage::from_fn(64, 32, quarters);
    let first = |file: Vec<u8>| {
        let reply = server.post(CHAT, &about(&[url(&file)], "a"));
        reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"]
            .as_f64()
            .unwrap()
    };
    let lying = image::imageops::rotate270(&upright);
    let mut photo = Vec::new();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new_with_quality(&mut photo, 100);
    // One entry: the orientation, which is 6.
    encoder
        .set_exif_metadata(
            b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0".into(),
        )
        .unwrap();
    lying.write_with_encoder(encoder).unwrap();
    let expected = first(saved(&upright, ImageFormat::Png));
    for file in [photo, saved(&upright, ImageFormat::WebP), saved(&upright, ImageFormat::Gif)] {
        assert!((first(file) - expected).abs() < 0.01);
    }
    assert!((first(saved(&lying, ImageFormat::Png)) - expected).abs() > 0.02);
    first(saved(&shades(1, 1, 0), ImageFormat::Png));
}

#[test]
fn a_bad_image_is_refused_by_its_cause_unless_it_is_history() {
    let (_home, server) = plain();
    let half = |format| {
        let file = saved(&shades(200, 200, 0), format);
        url(&file[..file.len() / 2])
    };
    let mut huge = saved(&shades(8, 8, 0), ImageFormat::Gif);
    huge[6..10].fill(0x80);
    let cases = [
        (half(ImageFormat::Png), "cut short"),
        (half(ImageFormat::Jpeg), "cut short"),
        (half(ImageFormat::Gif), "cut short"),
        (half(ImageFormat::WebP), "cut short"),
        (url(b"plain text"), "not a PNG"),
        ("data:image/png;base64,?".into(), "not base64"),
        ("https://example.invalid/a.png".into(), "fetches no URL"),
        (url(&huge), "32896 by 32896 pixels"),
        (url(&saved(&shades(5000, 1, 0), ImageFormat::Png)), "times as long"),
    ];
    for (url, cause) in cases {
        let mut request = about(&[url], "a");
        let refusal = server.refusal(CHAT, &request, 400);
        assert_has(refusal["message"].as_str().unwrap(), cause);
        assert_eq!(refusal["param"], "messages[0].content[0]");
        request["messages"]
            .as_array_mut()
            .unwrap()
            .extend([say("assistant", "b"), say("user", "c")]);
        server.post(CHAT, &request);
    }
}

#[test]
fn a_repositorys_projector_is_fetched_planned_and_counted() {
    let source = seeing(Machine::Cpu, &Tiny::of(Family::Plain), Sight::Gemma);
    let read = |name| std::fs::read(source.path(name)).unwrap();
    let hub = Hub::with([
        ("m-Q4_0.gguf", read("tiny.gguf")),
        ("mmproj-F32.gguf", vec![0]),
        ("mmproj-F16.gguf", read("mmproj.gguf")),
    ]);
    let home = hub.home();
    let weights = |flags| number(&home.json(&format!("plan owner/repo {flags}"))["weights_bytes"]);
    let planned = weights("");
    let blind = weights("--no-mmproj");
    let server = Server::start(&home, "owner/repo");
    server.post(CHAT, &about(&[url(&png(0))], "a"));
    assert!(planned > blind && server.ledger()["devices"][0]["weights_bytes"] == planned);
    assert_eq!(server.get("/props")["modalities"]["vision"], true);
}

#[test]
fn smolvlm_names_colours_with_the_logprobs_of_transformers() {
    let reference: Value = serde_json::from_str(include_str!("../data/smolvlm.json")).unwrap();
    let home = Home::new();
    let command = home.command(&format!("serve {} --port 0", pulled("smolvlm-256m:f16")));
    let server = Server::start_within(10 * PATIENCE, command);
    let ask = |colour, format| {
        let mut request = about(
            &[url(&saved(&RgbImage::from_pixel(256, 64, Rgb(colour)), format))],
            reference["question"].as_str().unwrap(),
        );
        request["logit_bias"] = Value::Null;
        server.post(CHAT, &request)
    };
    let red = ask([255, 0, 0], ImageFormat::Png);
    let blue = ask([0, 0, 255], ImageFormat::WebP);
    assert_has(&content(&red).to_lowercase(), "red");
    assert_has(&content(&blue).to_lowercase(), "blue");
    assert_eq!(red["usage"]["prompt_tokens"], reference["prompt_tokens"]);
    for (actual, expected) in
        items(&red["choices"][0]["logprobs"]["content"]).iter().zip(items(&reference["logprobs"]))
    {
        assert!(
            (actual["logprob"].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 0.03,
            "{actual} is not {expected}"
        );
    }
}

/// The image is a little larger than the one that the projector warms up with.
#[test]
fn a_card_that_refuses_the_projector_memory_costs_only_a_retry() {
    let model = Tiny { architecture: "qwen2vl", ..Tiny::of(Family::Plain) };
    let home = seeing(Machine::OneCard, &model, Sight::Qwen);
    let server = home.serve("--mmproj mmproj.gguf --kv-reserve 8192");
    let card = home.card(0);
    let workers = server.worker_pids();
    server.post(CHAT, &chat(&["", "a"], 1));
    card.set(Panel::AllocationsToRefuse, 1);
    server.post(CHAT, &about(&[url(&saved(&shades(512, 256, 0), ImageFormat::Png))], "a"));
    assert_eq!((server.worker_pids(), card.get(Panel::Refusals)), (workers, 1));
}
