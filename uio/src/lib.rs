//! uio
