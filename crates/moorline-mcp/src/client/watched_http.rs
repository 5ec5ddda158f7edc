//! Notices that a streamable HTTP server may be gone. Unlike a pipe, nothing closes when it dies or is started anew.

use std::{collections::HashMap, sync::Arc};

use futures_util::stream::BoxStream;
use reqwest::header::{HeaderName, HeaderValue};
use rmcp::{
    model::{ClientJsonRpcMessage, JsonRpcMessage},
    transport::streamable_http_client::{
        StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
    },
};
use sse_stream::Sse;
use tokio::sync::Notify;

type Headers = HashMap<HeaderName, HeaderValue>;
type Result<T> = std::result::Result<T, StreamableHttpError<reqwest::Error>>;

#[derive(Clone)]
pub(super) struct WatchedHttp {
    pub(super) client: reqwest::Client,
    pub(super) may_be_gone: Arc<Notify>,
}

impl WatchedHttp {
    fn watch<T>(&self, result: Result<T>) -> Result<T> {
        use StreamableHttpError::{Client, UnexpectedServerResponse};
        if matches!(result, Err(Client(_) | UnexpectedServerResponse(_))) {
            self.may_be_gone.notify_one();
        }
        result
    }
}

impl StreamableHttpClient for WatchedHttp {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse> {
        self.watch(match self.client.post_message(uri, message, session, token, headers).await {
            // An error that names no request would answer none, and the call would wait until its timeout. Many servers
            // send one for a session that they do not know.
            Ok(StreamableHttpPostResponse::Json(JsonRpcMessage::Error(refusal), _))
                if refusal.id.is_none() =>
            {
                Err(StreamableHttpError::UnexpectedServerResponse(refusal.error.message))
            }
            response => response,
        })
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<BoxStream<'static, std::result::Result<Sse, sse_stream::Error>>> {
        self.watch(self.client.get_stream(uri, session, last_event, token, headers).await)
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<()> {
        self.client.delete_session(uri, session, token, headers).await
    }
}
