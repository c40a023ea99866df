//! ggml's devices: local GPUs, those that other machines lend, and imagined ones for planning.

use std::ffi::CString;
use std::net::{SocketAddrV4, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use llama_cpp_2::{
    LlamaBackendDevice, LlamaBackendDeviceType as Type, list_llama_ggml_backend_devices,
};
use llama_cpp_sys_2 as sys;
use serde::Serialize;

use super::backend::backend;
use super::{modules, shim};

/// A device that layers can be offloaded to.
#[derive(Debug, Clone, Serialize)]
pub struct Gpu {
    #[serde(skip)]
    pub(super) index: usize,
    pub name: String,
    pub description: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Its memory is a part of the RAM.
    pub is_unified: bool,
    /// Otherwise `free_bytes` is short only of this process's own buffers, as with Metal.
    #[serde(skip)]
    pub sees_other_programs: bool,
}

fn devices() -> Vec<LlamaBackendDevice> {
    backend();
    list_llama_ggml_backend_devices()
}

fn describe(device: LlamaBackendDevice) -> Gpu {
    let is_simulated_metal =
        device.backend == "Simulated" && device.device_type == Type::IntegratedGpu;
    Gpu {
        sees_other_programs: device.backend != "MTL" && !is_simulated_metal,
        // Metal calls every GPU a card, even that of Apple silicon.
        is_unified: device.device_type == Type::IntegratedGpu
            || (device.backend == "MTL" && cfg!(target_arch = "aarch64")),
        index: device.index,
        name: device.name,
        description: device.description,
        total_bytes: device.memory_total as u64,
        free_bytes: device.memory_free as u64,
    }
}

/// The devices to use, in layer order: nodes first, so that the output stays on this machine.
/// The local ones are of one back end and kind: a module's before the build's, and cards before an
/// integrated GPU. So a card that two back ends offer counts once.
pub fn gpus() -> Vec<Gpu> {
    let (remote, local): (Vec<_>, Vec<_>) =
        devices().into_iter().partition(|device| device.backend == "RPC");
    let modules = modules();
    let is_built_in =
        |device: &LlamaBackendDevice| modules.iter().all(|module| module.name != device.backend);
    let best = local
        .iter()
        .filter(|device| matches!(device.device_type, Type::Gpu | Type::IntegratedGpu))
        .min_by_key(|device| (is_built_in(device), device.device_type != Type::Gpu))
        .cloned();
    let like_best = |device: &LlamaBackendDevice| {
        best.as_ref().is_some_and(|best| {
            (&best.backend, best.device_type) == (&device.backend, device.device_type)
        })
    };
    remote.into_iter().chain(local.into_iter().filter(like_best)).map(describe).collect()
}

pub fn gpu(name: &str) -> Option<Gpu> {
    devices().into_iter().find(|device| device.name == name).map(describe)
}

/// Adds a card that holds nothing and computes nothing, for a sketched model to be placed on.
pub fn imagine_gpu(name: &str, bytes: u64) -> Result<Gpu> {
    backend();
    let name = CString::new(name)?;
    // SAFETY: the shim copies the name.
    unsafe { shim::lw_imagine_gpu(name.as_ptr(), bytes as usize) };
    devices().pop().map(describe).context("ggml did not take the device")
}

/// Adds the devices of the node at `HOST:PORT`.
pub fn add_node(address: &str) -> Result<()> {
    // A node serves one client at a time, so a second look from this process could wait for ever.
    if devices().iter().any(|device| device.description == address) {
        return Ok(());
    }
    // ggml aborts on a node that is not there, so look first.
    let reach = || {
        let found = address.to_socket_addrs()?.find(|found| found.is_ipv4());
        TcpStream::connect_timeout(
            &found.context("it has no IPv4 address")?,
            Duration::from_secs(5),
        )?;
        anyhow::Ok(())
    };
    reach().with_context(|| {
        format!("cannot reach the node {address}; is `longwick node` running there?")
    })?;
    let endpoint = CString::new(address)?;
    // SAFETY: ggml copies the endpoint, and the registry entry that it returns lives for good.
    unsafe {
        let node = shim::ggml_backend_rpc_add_server(endpoint.as_ptr());
        ensure!(!node.is_null(), "the node {address} offers no device");
        sys::ggml_backend_register(node);
        super::backend::watch_devices();
    }
    Ok(())
}

/// Lends this machine's GPUs, or else its CPU, to one client at a time. Returns only on failure.
pub fn serve_node(address: SocketAddrV4, threads: usize) -> Result<()> {
    let mut indexes: Vec<_> = gpus().iter().map(|gpu| gpu.index).collect();
    if indexes.is_empty() {
        indexes.extend(
            devices().iter().filter(|device| device.device_type == Type::Cpu).map(|cpu| cpu.index),
        );
    }
    let endpoint = CString::new(address.to_string())?;
    // SAFETY: the indexes came from ggml's own list, and both arrays outlive the call.
    unsafe {
        let mut lent: Vec<_> =
            indexes.into_iter().map(|index| sys::ggml_backend_dev_get(index)).collect();
        shim::ggml_backend_rpc_start_server(
            endpoint.as_ptr(),
            std::ptr::null(),
            threads,
            lent.len(),
            lent.as_mut_ptr(),
        );
    }
    bail!("cannot listen on {address}; is the port in use?")
}
