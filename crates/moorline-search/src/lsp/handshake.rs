//! The first messages to a server: what this client can do, and the user's settings.

use lsp_types::{
    ClientCapabilities, ClientInfo, DiagnosticClientCapabilities, DidChangeConfigurationParams,
    DidChangeWatchedFilesClientCapabilities, GotoCapability, HoverClientCapabilities,
    InitializeParams, InitializedParams, MarkupKind, PublishDiagnosticsClientCapabilities,
    ReferenceClientCapabilities, TextDocumentClientCapabilities,
    TextDocumentSyncClientCapabilities, Url, WorkspaceClientCapabilities, WorkspaceFolder,
    notification::{DidChangeConfiguration, Initialized},
    request::Initialize,
};
use serde_json::{Value, json};

use super::connection::Channel;
use crate::SearchError;

/// How a server gives a file's diagnostics.
#[derive(Clone, Copy)]
pub(super) enum DiagnosticsMode {
    /// It answers when it is asked.
    Pull,
    /// It sends them when it has them.
    Push,
}

pub(super) async fn perform(channel: &Channel, root: Url) -> Result<DiagnosticsMode, SearchError> {
    let options = channel.config.initialization_options.clone();
    let answer = channel.request::<Initialize>(initialize_params(root, options)).await?;
    channel.notify::<Initialized>(InitializedParams {})?;
    let settings = match &channel.config.settings {
        Value::Null => json!({}),
        settings => settings.clone(),
    };
    channel.notify::<DidChangeConfiguration>(DidChangeConfigurationParams { settings })?;
    // Not read as an `InitializeResult`, which would refuse a server for a capability that is never used.
    let answers_requests = answer["capabilities"]["diagnosticProvider"].is_object();
    Ok(if answers_requests { DiagnosticsMode::Pull } else { DiagnosticsMode::Push })
}

#[allow(deprecated, reason = "a server that knows no workspace folders needs `rootUri`")]
fn initialize_params(root: Url, options: Value) -> InitializeParams {
    InitializeParams {
        client_info: Some(ClientInfo { name: "moorline".into(), version: None }),
        root_uri: Some(root.clone()),
        workspace_folders: Some(vec![WorkspaceFolder { uri: root, name: "root".into() }]),
        initialization_options: Some(options),
        capabilities: capabilities(),
        ..Default::default()
    }
}

fn capabilities() -> ClientCapabilities {
    let workspace = WorkspaceClientCapabilities {
        configuration: Some(true),
        did_change_watched_files: Some(DidChangeWatchedFilesClientCapabilities {
            dynamic_registration: Some(true),
            ..Default::default()
        }),
        ..Default::default()
    };
    let text_document = TextDocumentClientCapabilities {
        synchronization: Some(TextDocumentSyncClientCapabilities {
            did_save: Some(true),
            ..Default::default()
        }),
        definition: Some(GotoCapability { link_support: Some(true), ..Default::default() }),
        references: Some(ReferenceClientCapabilities::default()),
        hover: Some(HoverClientCapabilities {
            content_format: Some(vec![MarkupKind::Markdown, MarkupKind::PlainText]),
            ..Default::default()
        }),
        publish_diagnostics: Some(PublishDiagnosticsClientCapabilities {
            version_support: Some(true),
            ..Default::default()
        }),
        diagnostic: Some(DiagnosticClientCapabilities::default()),
        ..Default::default()
    };
    ClientCapabilities {
        workspace: Some(workspace),
        text_document: Some(text_document),
        ..Default::default()
    }
}

#[test]
fn a_server_is_promised_only_what_this_client_does() {
    let root = "file:///work";
    let expected = json!({
        "processId": null,
        "clientInfo": {"name": "moorline"},
        "rootUri": root,
        "workspaceFolders": [{"uri": root, "name": "root"}],
        "initializationOptions": null,
        "capabilities": {
            "workspace": {
                "configuration": true,
                "didChangeWatchedFiles": {"dynamicRegistration": true},
            },
            "textDocument": {
                "synchronization": {"didSave": true},
                "definition": {"linkSupport": true},
                "references": {},
                "hover": {"contentFormat": ["markdown", "plaintext"]},
                "publishDiagnostics": {"versionSupport": true},
                "diagnostic": {},
            },
        },
    });
    assert_eq!(json!(initialize_params(root.parse().unwrap(), Value::Null)), expected);
}
