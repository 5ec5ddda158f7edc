//! Serves an agent over A2A and MCP.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::Args;
use moorline::Settings;
use moorline_server::{Connections, ServerBuilder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};

use super::{Context, VerbResult};
use crate::{
    exit::{Exit, Failure},
    interrupt, output,
};

const BACKLOG: u32 = 4096;
/// Each task holds a few descriptors. Far more would slow down every child that closes them all.
const DESCRIPTORS: u64 = 65_536;

#[derive(Args)]
pub(crate) struct Serve {
    /// The address to bind; any but loopback needs MOORLINE_SERVE_TOKEN
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080")]
    listen: String,
    /// Offer the MCP tools on standard input and output instead of listening
    #[arg(long, conflicts_with = "listen")]
    mcp_stdio: bool,
    /// The workspace
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath, default_value = ".")]
    folder: PathBuf,
    /// The name on the agent card
    #[arg(long, default_value = "moorline")]
    name: String,
    /// A name that clients reach the server by, such as a container's; may be repeated
    #[arg(long, value_name = "NAME")]
    host_name: Vec<String>,
    /// The URL for the agent card, behind a proxy
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// With a shared store, the replicas that serve the same contexts and memory (default: default)
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// How many tasks run at once
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    max_tasks: u32,
    /// How many more may wait before new ones are refused
    #[arg(long, value_name = "N", default_value_t = 4096)]
    max_queue: u32,
    /// How many connections may be open before new ones are refused
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,
    /// How long a connection may go without a request; behind a proxy, make it longer than the proxy's
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = more_than_zero)]
    idle_timeout: Duration,
    /// How long running tasks get to finish after SIGTERM; the rest stay resumable
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = Settings::parse_duration)]
    drain: Duration,
    #[command(flatten)]
    settings: Settings,
}

fn more_than_zero(text: &str) -> Result<Duration, String> {
    let duration = Settings::parse_duration(text)?;
    if duration.is_zero() { Err("it must be more than zero".into()) } else { Ok(duration) }
}

pub(super) async fn run(context: &Context, arguments: Serve) -> VerbResult {
    let moorline = &context.moorline;
    let token = moorline.environment().get("MOORLINE_SERVE_TOKEN");
    let listener = if arguments.mcp_stdio {
        None
    } else {
        Some(bind(&arguments.listen, token.is_some()).await?)
    };
    let agent = moorline.agent(&arguments.folder, arguments.settings.clone())?;
    agent.notices().iter().for_each(|notice| output::notice(notice));
    // Memory works without a model, and tasks wait for one.
    if let Err(missing) = agent.require_provider() {
        output::notice(&format!("tasks will pause: {missing}"));
    }
    allow_more_descriptors();
    let signalled = interrupt::listen()?;
    let (builder, hosting) = moorline.server(&agent)?;
    let server =
        configure(context, builder, &arguments, token)?.start().map_err(Failure::refused)?;
    let stop = async {
        signalled.await;
        server.drain(arguments.drain).await;
    };
    let served = match listener {
        Some(listener) => {
            let address = listener.local_addr().map_err(Failure::refused)?;
            output::line(format_args!("listening on http://{address}"));
            let connections = Connections::new()
                .limit(arguments.max_connections)
                .idle_timeout(arguments.idle_timeout);
            connections.serve(listener, server.router(), stop).await;
            Ok(())
        }
        None => tokio::select! {
            left = server.serve_mcp(tokio::io::stdin(), tokio::io::stdout()) => left.map_err(Failure::refused),
            () = stop => Ok(()),
        },
    };
    server.drain(arguments.drain).await;
    hosting.close().await;
    served.map(|()| Exit::Done)
}

fn configure(
    context: &Context,
    builder: ServerBuilder,
    arguments: &Serve,
    token: Option<String>,
) -> Result<ServerBuilder, Failure> {
    let mut builder =
        builder.name(&arguments.name).capacity(arguments.max_tasks, arguments.max_queue);
    for name in arguments.host_name.iter().chain(&arguments.public_url).chain([&arguments.listen]) {
        builder = builder.allow_host(name);
    }
    if let Some(url) = &arguments.public_url {
        builder = builder.public_url(url);
    }
    if let Some(token) = token {
        builder = builder.token(&token);
    }
    match (context.moorline.shares_store(), &arguments.pool) {
        (true, pool) => Ok(builder.replica_of(pool.as_deref().unwrap_or("default"))),
        (false, None) => Ok(builder),
        (false, Some(_)) => Err(Failure::usage("--pool needs a shared store; set MOORLINE_STORE")),
    }
}

async fn bind(text: &str, has_token: bool) -> Result<TcpListener, Failure> {
    let address: Option<SocketAddr> = tokio::net::lookup_host(text)
        .await
        .ok()
        .and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    let address = address.ok_or_else(|| {
        Failure::usage(format_args!("--listen: `{text}` is not an address such as 127.0.0.1:8080"))
    })?;
    if !address.ip().is_loopback() && !has_token {
        return Err(Failure::usage(format_args!(
            "anyone who reaches {address} could run commands here; set MOORLINE_SERVE_TOKEN, or listen on loopback"
        )));
    }
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| Failure::refused(format_args!("cannot listen on {address}: {error}")))
}

/// With too few, tasks pause and are tried again, so a refusal here is no reason not to serve.
fn allow_more_descriptors() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(DESCRIPTORS, |maximum| maximum.min(DESCRIPTORS));
    if current.is_some_and(|current| current < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
    {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
