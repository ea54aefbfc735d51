//! A resource behind a vendor's `xa_switch_t`.
#![forbid(unsafe_code)]

use std::ffi::{CString, c_long};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use multitrans_resource_manager::{
    Fault, FaultKind, ResourceKind, ResourceManager, ResourceSpec, Vote, XaCode, Xid,
};
use multitrans_xa_switch::{RawXid, Verb, XaSwitch, flags};

/// XA's limit on an open string, less the closing NUL.
const MAX_OPEN_STRING: usize = 255;
const SCAN_BATCH: usize = 64;
/// This limit ends a scan that a library keeps restarting.
const MAX_BRANCHES: usize = 100_000;

/// A resource of `kind = "xa"`. Enlisting it starts its branch; the TP then works through the
/// vendor's own API. XA ties that work to a thread, so use one thread for all of it.
#[derive(Debug, Default)]
pub struct XaLibrary {
    switch: Option<XaSwitch>,
    open: bool,
    /// Whether a branch is between `xa_start` and `xa_end`.
    active: bool,
}

impl XaLibrary {
    fn switch(&self) -> Result<&XaSwitch, Fault> {
        self.switch
            .as_ref()
            .filter(|_| self.open)
            .ok_or_else(|| FaultKind::Unreachable.because("the library is not open"))
    }

    fn call(&self, verb: Verb, xid: &Xid, flags: c_long) -> Result<XaCode, Fault> {
        let raw = RawXid::new(xid.format(), xid.gtrid(), xid.bqual());
        match XaCode(self.switch()?.call(verb, raw, flags)) {
            XaCode::OK => Ok(XaCode::OK),
            XaCode::RDONLY if verb == Verb::Prepare => Ok(XaCode::RDONLY),
            code => Err(fault(&format!("{verb:?}").to_lowercase(), code)),
        }
    }

    fn end(&mut self, xid: &Xid, flags: c_long) -> Result<(), Fault> {
        if std::mem::take(&mut self.active) {
            self.call(Verb::End, xid, flags)?;
        }
        Ok(())
    }
}

fn fault(call: &str, code: XaCode) -> Fault {
    let kind = match code {
        XaCode::RMFAIL => FaultKind::Unreachable,
        XaCode::NOTA => FaultKind::UnknownBranch,
        XaCode::RBCOMMFAIL | XaCode::RBDEADLOCK | XaCode::RBTRANSIENT => FaultKind::Conflict,
        _ if code.is_rolled_back() => FaultKind::Refused,
        _ if code.is_heuristic() => FaultKind::Heuristic(code),
        _ => FaultKind::Other,
    };
    kind.because(format!("xa_{call} returned {code}"))
}

impl ResourceManager for XaLibrary {
    fn connect(&mut self, resource: &ResourceSpec) -> Result<String, Fault> {
        static NEXT_RMID: AtomicI32 = AtomicI32::new(1);
        let unusable = |why: &str| FaultKind::Other.because(why);
        let ResourceKind::Xa {
            library,
            symbol,
            instance,
        } = &resource.kind
        else {
            return Err(unusable(
                r#"the TP uses it as an XA library, but its `kind` is not "xa""#,
            ));
        };
        let info = CString::new(resource.connection.as_str())
            .ok()
            .filter(|info| info.count_bytes() <= MAX_OPEN_STRING);
        let info =
            info.ok_or_else(|| unusable("an open string has at most 255 bytes, and no NUL"))?;
        self.disconnect();
        let load = || XaSwitch::load(library, symbol, NEXT_RMID.fetch_add(1, Ordering::Relaxed));
        let switch = self
            .switch
            .take()
            .map_or_else(load, Ok)
            .map_err(|error| unusable(&error.to_string()))?;
        let switch = self.switch.insert(switch);
        match XaCode(switch.open(&info)) {
            XaCode::OK => self.open = true,
            code => return Err(fault("open", code)),
        }
        Ok(format!("{}, open string {instance:04x}", switch.name()))
    }

    fn disconnect(&mut self) {
        if let Ok(switch) = self.switch() {
            switch.close();
        }
        (self.open, self.active) = (false, false);
    }

    fn start(&mut self, xid: &Xid, _: Duration) -> Result<(), Fault> {
        self.call(Verb::Start, xid, flags::NONE)?;
        self.active = true;
        Ok(())
    }

    fn prepare(&mut self, xid: &Xid) -> Result<Vote, Fault> {
        self.end(xid, flags::SUCCESS)?;
        Ok(match self.call(Verb::Prepare, xid, flags::NONE)? {
            XaCode::RDONLY => Vote::ReadOnly,
            _ => Vote::Prepared { receipt: None },
        })
    }

    fn commit_one_phase(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end(xid, flags::SUCCESS)?;
        self.call(Verb::Commit, xid, flags::ONE_PHASE).map(drop)
    }

    fn abort(&mut self, xid: &Xid) -> Result<(), Fault> {
        // Only the rollback undoes the work, since some libraries ignore TMFAIL. But either call
        // may say that the branch has lost a conflict.
        let ended = self.end(xid, flags::FAIL);
        match self.call(Verb::Rollback, xid, flags::NONE) {
            Err(fault) if !matches!(fault.kind, FaultKind::Refused | FaultKind::UnknownBranch) => {
                Err(fault)
            }
            _ => ended.or_else(|fault| match fault.kind {
                FaultKind::Conflict => Err(fault),
                _ => Ok(()),
            }),
        }
    }

    fn commit(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.call(Verb::Commit, xid, flags::NONE).map(drop)
    }

    fn rollback(&mut self, xid: &Xid) -> Result<(), Fault> {
        match self.call(Verb::Rollback, xid, flags::NONE) {
            Err(fault) if !matches!(fault.kind, FaultKind::Refused | FaultKind::Conflict) => {
                Err(fault)
            }
            _ => Ok(()),
        }
    }

    fn recover(&mut self) -> Result<Vec<Xid>, Fault> {
        let (switch, mut xids) = (self.switch()?, Vec::new());
        // Recovery takes a missing branch for finished, so a garbled list must be an error.
        let garbled = || {
            FaultKind::Other.because(
                "xa_recover returned a garbled list; settle its branches with the vendor's tools",
            )
        };
        let mut batch = [RawXid::NULL; SCAN_BATCH];
        loop {
            let code = switch.recover(
                &mut batch,
                if xids.is_empty() {
                    flags::START_SCAN
                } else {
                    flags::NONE
                },
            );
            let count = usize::try_from(code).map_err(|_| fault("recover", XaCode(code)))?;
            for raw in batch
                .get(..count)
                .filter(|_| xids.len() < MAX_BRANCHES)
                .ok_or_else(garbled)?
            {
                let (format, gtrid, bqual) = raw.parts().ok_or_else(garbled)?;
                xids.push(Xid::new(format, gtrid, bqual).map_err(|_| garbled())?);
            }
            if count < SCAN_BATCH {
                switch.recover(&mut batch, flags::END_SCAN);
                return Ok(xids);
            }
        }
    }

    fn forget(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.call(Verb::Forget, xid, flags::NONE).map(drop)
    }
}

impl Drop for XaLibrary {
    fn drop(&mut self) {
        self.disconnect();
    }
}
