//! What a hub tells its observer.

/// Something that happened to a hub's servers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HubEvent {
    /// [`McpHub::tools`](crate::McpHub::tools) now gives a different list.
    ToolsChanged,
    /// A server did not start, or has stopped. Its tools are withdrawn.
    #[non_exhaustive]
    ServerLost {
        /// Its name.
        server: String,
        /// What happened, with the end of its stderr.
        cause: String,
    },
    /// A server listed a tool in a form that cannot be read. Its other tools are offered.
    #[non_exhaustive]
    ToolLeftOut {
        /// The server's name.
        server: String,
        /// The tool's name.
        tool: String,
        /// What is wrong with it.
        cause: String,
    },
}
