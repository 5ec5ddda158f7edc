/// Whether this process ignores SIGHUP, as it does under `nohup`. Ask before installing a handler, which would end that.
#[allow(unsafe_code)]
pub fn ignores_hangup() -> bool {
    // SAFETY: with no new action, `sigaction` only writes to a local, for which all-zero is valid.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
