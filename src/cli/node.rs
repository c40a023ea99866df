//! `node`: lends this machine's devices over llama.cpp's RPC protocol.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use tracing::{info, warn};

use super::flags::BackendModules;
use super::values::count;
use crate::shared::llama;

#[derive(clap::Args)]
pub struct Args {
    /// The protocol has no authentication, so open it only to a network that you trust
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST)]
    host: Ipv4Addr,
    #[arg(long, default_value_t = 50052, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// CPU threads [default: one for each physical core]
    #[arg(long, short = 't', value_name = "N", value_parser = count(1, 512))]
    threads: Option<usize>,
    #[command(flatten)]
    modules: BackendModules,
}

pub fn run(args: &Args) -> Result<()> {
    args.modules.load()?;
    let address = SocketAddrV4::new(args.host, args.port);
    if args.host.is_loopback() {
        info!(
            "lending devices at {address}; the protocol has no authentication, so any local user can use them"
        );
    } else {
        warn!(
            "the protocol has no authentication or encryption: anyone who can reach {address} may gain control of this machine"
        );
    }
    llama::serve_node(address, args.threads.unwrap_or_else(llama::default_threads))
}
