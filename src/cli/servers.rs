//! How commands find a running server: it keeps a file with its address, locked while it lives.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Result;
use tempfile::NamedTempFile;

use crate::shared::files;
use crate::shared::paths::Paths;

/// The file goes when the result is dropped.
pub fn announce(mut address: SocketAddr, paths: &Paths) -> Result<NamedTempFile> {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    fs::create_dir_all(&paths.servers)?;
    let mut file =
        NamedTempFile::with_prefix_in(format!("{}-", std::process::id()), &paths.servers)?;
    file.as_file().lock()?;
    write!(file, "http://{address}")?;
    Ok(file)
}

/// Clears away the files of servers that were killed.
pub fn addresses(paths: &Paths) -> Vec<String> {
    let address = |path| {
        // An empty one is still being made.
        let address = fs::read_to_string(&path).ok().filter(|address| !address.is_empty())?;
        if File::open(&path).ok()?.try_lock_shared().is_ok() {
            _ = fs::remove_file(&path);
            return None;
        }
        Some(address)
    };
    files::walk(&paths.servers, 1).into_iter().filter_map(address).collect()
}
