//! A module's `.eh_frame`, and the index to it.

use framehop::{AllocationPolicy, MustNotAllocateDuringUnwind};
use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, Encoding, EndianSlice, LittleEndian, Pointer, UnwindContext,
    UnwindSection, UnwindTableRow, Vendor,
};

use crate::Rule;

type Storage = <MustNotAllocateDuringUnwind as AllocationPolicy>::GimliUnwindContextStorage<usize>;
pub(crate) type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;
pub(crate) type Row = UnwindTableRow<usize, Storage>;

/// Addresses are as the file states them.
pub struct Tables<'a> {
    /// `.eh_frame_hdr`.
    pub header: &'a [u8],
    pub header_address: u64,
    /// It may run on to the end of its segment, since only section headers give its length.
    pub eh_frame: &'a [u8],
    pub eh_frame_address: u64,
}

impl Tables<'_> {
    pub fn find_eh_frame(header: &[u8], header_address: u64) -> Option<u64> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(header_address);
        match EhFrameHdr::new(header, LittleEndian).parse(&bases, 8).ok()?.eh_frame_ptr() {
            Pointer::Direct(address) => Some(address),
            Pointer::Indirect(_) => None,
        }
    }

    /// `translate` is given the row for `address`, if that is in an ordinary function.
    #[inline(never)]
    pub(crate) fn rule_at(
        &self,
        address: u64,
        translate: fn(&Row, &Section, Encoding) -> Option<Rule>,
    ) -> Option<Rule> {
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(self.header_address)
            .set_eh_frame(self.eh_frame_address);
        let mut eh_frame = EhFrame::new(self.eh_frame, LittleEndian);
        // It adds only the instruction for signed return addresses.
        eh_frame.set_vendor(Vendor::AArch64);
        let header = EhFrameHdr::new(self.header, LittleEndian).parse(&bases, 8).ok()?;
        let index = header.table()?;
        let entry_for =
            |address| index.fde_for_address(&eh_frame, &bases, address, EhFrame::cie_from_offset).ok();

        let Some(entry) = entry_for(address) else {
            return entry_for(address + 1).map(|_| Rule::PLANTED);
        };
        if entry.is_signal_trampoline() {
            return Some(Rule::SIGNAL);
        }
        let mut context = UnwindContext::<usize, Storage>::new_in();
        let row = entry.unwind_info_for_address(&eh_frame, &bases, &mut context, address).ok()?;
        translate(row, &eh_frame, entry.cie().encoding())
    }
}
