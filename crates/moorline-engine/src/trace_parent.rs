//! A caller's place in a distributed trace.

use std::fmt;

/// A W3C `traceparent`: the span that a task's own spans go under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceParent {
    /// The trace.
    pub trace_id: u128,
    /// The caller's span.
    pub span_id: u64,
    /// Whether the caller records the trace.
    pub is_sampled: bool,
}

impl TraceParent {
    /// Reads the header or the variable. `None` if it is not valid, which the standard says to treat as absent.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.trim().split('-');
        let mut hex = |digits: usize| {
            let is_hex =
                |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            let field = fields.next().filter(|field| field.len() == digits).filter(is_hex)?;
            u128::from_str_radix(field, 16).ok()
        };
        let (version, trace_id, span_id, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        // Only a later version may have more fields.
        let is_known = version != 0xff && (version > 0 || fields.next().is_none());
        (is_known && trace_id != 0 && span_id != 0).then_some(Self {
            trace_id,
            span_id,
            is_sampled: flags & 1 == 1,
        })
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "00-{:032x}-{:016x}-{:02x}",
            self.trace_id,
            self.span_id,
            u8::from(self.is_sampled)
        )
    }
}

#[test]
fn only_what_the_standard_allows_is_read() {
    let (trace, span) = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331");
    let read = |text: String| TraceParent::parse(&text).map(|parent| parent.to_string());
    assert_eq!(read(format!("00-{trace}-{span}-02")), Some(format!("00-{trace}-{span}-00")));
    assert_eq!(
        read(format!(" 01-{trace}-{span}-03-more\n")),
        Some(format!("00-{trace}-{span}-01"))
    );
    for bad in [
        format!("00-{trace}-{span}"),
        format!("00-{trace}-{span}-01-more"),
        format!("ff-{trace}-{span}-01"),
        format!("00-{trace}-{span}-+1"),
        format!("00-{}-{span}-01", trace.to_uppercase()),
        format!("00-{:032}-{span}-01", 0),
        format!("00-{trace}-{:016}-01", 0),
    ] {
        assert_eq!(read(bad), None);
    }
}
