//! `moorline acp`, driven by the real `acpx` and by a client of our own. Every message must pass the official schema.

mod acpx;
mod asking;
mod backends;
mod client;
mod endings;
mod schema;
mod servers;
mod sessions;
mod wire;

use std::{path::PathBuf, sync::LazyLock};

use moorline_e2e::peers;

const PINS: [&str; 2] = ["acpx@0.19.1", "@agentclientprotocol/sdk@2.12.1"];

/// Their `node_modules`, and the folder of their Node.
static CLIENTS: LazyLock<(PathBuf, PathBuf)> =
    LazyLock::new(|| peers::npm_on_node_22("acp-clients", &PINS));
