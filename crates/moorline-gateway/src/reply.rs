//! An upstream's reply on its way to the agent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::Response;
use hyper::body::{Body, Frame};

use crate::headers;
use crate::mask::Mask;
use crate::meter::Meter;
use crate::network::NetworkError;
use crate::refusal::Refusal;

pub(crate) fn for_agent(
    reply: reqwest::Response,
    mut meter: Option<Meter>,
    key: Option<&str>,
) -> Result<Response<ReplyBody>, Refusal> {
    let (head, upstream) = Response::from(reply).into_parts();
    let mut headers = headers::end_to_end(head.headers);
    let mut mask = key.and_then(Mask::new);
    if let Some(mask) = &mask {
        headers.values_mut().for_each(|value| mask.header(value));
    }
    mask.take_if(|_| head.status.is_success());
    if headers::is_compressed(&headers) {
        if mask.is_some() {
            return Err(Refusal::CompressedError(head.status));
        }
        if meter.take().is_some() {
            tracing::warn!("the provider compressed a reply unasked, so its usage is not counted");
        }
    }
    if let Some(meter) = &mut meter
        && head.status.is_success()
    {
        meter.note_success();
    }
    let mut response = Response::new(ReplyBody { upstream, meter, mask, state: State::Open });
    *response.status_mut() = head.status;
    *response.headers_mut() = headers;
    Ok(response)
}

/// Reads from upstream only when the agent's connection asks for more, so it queues nothing.
pub(crate) struct ReplyBody {
    upstream: reqwest::Body,
    /// Reports when it is dropped, unless it has already.
    meter: Option<Meter>,
    mask: Option<Mask>,
    state: State,
}

enum State {
    Open,
    Cut(NetworkError),
    Ended,
}

impl ReplyBody {
    fn poll_upstream(&mut self, context: &mut Context<'_>) -> Poll<Bytes> {
        match ready!(Pin::new(&mut self.upstream).poll_frame(context)) {
            Some(Ok(frame)) => {
                let bytes = frame.into_data().unwrap_or_default();
                if let Some(meter) = &mut self.meter {
                    meter.read(&bytes);
                }
                Poll::Ready(match &mut self.mask {
                    Some(mask) => mask.push(&bytes).into(),
                    None => bytes,
                })
            }
            Some(Err(error)) => {
                let error = NetworkError::from(error);
                tracing::debug!(%error, "a reply broke off");
                (self.meter, self.state) = (None, State::Cut(error));
                // On an error hyper discards what it has not yet written, so it gets a turn to write.
                context.waker().wake_by_ref();
                Poll::Pending
            }
            None => {
                (self.meter, self.state) = (None, State::Ended);
                Poll::Ready(self.mask.take().map(Mask::finish).unwrap_or_default().into())
            }
        }
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = NetworkError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, NetworkError>>> {
        while matches!(self.state, State::Open) {
            let bytes = ready!(self.poll_upstream(context));
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
        }
        Poll::Ready(match std::mem::replace(&mut self.state, State::Ended) {
            State::Cut(error) => Some(Err(error)),
            State::Open | State::Ended => None,
        })
    }
}
