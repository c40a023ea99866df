//! Writes files as `torch.save` does: a ZIP archive of a pickled dictionary, and its tensors' values.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

#[derive(Default)]
pub struct Pickle {
    items: Vec<u8>,
    storages: Vec<Vec<u8>>,
}

impl Pickle {
    /// A single value stands for all, and takes no more room.
    pub fn tensor(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        let stride = |axis| if values.len() == 1 { 0 } else { shape[axis + 1..].iter().product() };
        let strides = Vec::from_iter((0..shape.len()).map(stride));
        let storage = tuple([
            text("storage"),
            global("torch", "FloatStorage"),
            text(&self.storages.len().to_string()),
            text("cpu"),
            number(values.len()),
        ]);
        let arguments = [
            [&storage[..], b"Q"].concat(),
            number(0),
            tuple(shape.iter().copied().map(number)),
            tuple(strides.into_iter().map(number)),
            b"\x89".into(),
            call("collections", "OrderedDict", []),
        ];
        self.items
            .extend([text(name), call("torch._utils", "_rebuild_tensor_v2", arguments)].concat());
        self.storages.push(values.iter().flat_map(|value| value.to_le_bytes()).collect());
    }

    /// An entry whose value is what Python gets from `module.function(argument)`.
    pub fn result(&mut self, name: &str, module: &str, function: &str, argument: &str) {
        self.items.extend([text(name), call(module, function, [text(argument)])].concat());
    }

    pub fn bytes(&self) -> Vec<u8> {
        let pickle = [b"\x80\x02}(", &self.items[..], b"u."].concat();
        let storages =
            self.storages.iter().enumerate().map(|(at, bytes)| (format!("data/{at}"), bytes));
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, bytes) in [("data.pkl".into(), &pickle)].into_iter().chain(storages) {
            archive.start_file(format!("model/{name}"), options).unwrap();
            archive.write_all(bytes).unwrap();
        }
        archive.finish().unwrap().into_inner()
    }
}

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn number(number: usize) -> Vec<u8> {
    [b"J", &(number as u32).to_le_bytes()[..]].concat()
}

fn global(module: &str, name: &str) -> Vec<u8> {
    format!("c{module}\n{name}\n").into()
}

fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"(", &Vec::from_iter(items).concat()[..], b"t"].concat()
}

fn call(module: &str, function: &str, arguments: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [global(module, function), tuple(arguments), b"R".into()].concat()
}
