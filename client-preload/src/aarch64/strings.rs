//! The functions that compiled code calls by itself. The program's own may not be ready, or may allocate.

core::arch::global_asm!(
    ".pushsection .text.heapshim_strings,\"ax\",@progbits",
    ".balign 4",
    ".irp name, memcpy, memmove, memset, memcmp, bcmp, strlen, getauxval",
    ".globl \\name; .hidden \\name; .type \\name, %function",
    ".endr",
    "memcpy:",
    "memmove:",
    "mov x3, x0; sub x4, x0, x1; cmp x4, x2; b.lo 4f",
    "2: cmp x2, #16; b.lo 3f; ldp x4, x5, [x1], #16; stp x4, x5, [x3], #16; sub x2, x2, #16; b 2b",
    "3: cbz x2, 9f; ldrb w4, [x1], #1; strb w4, [x3], #1; sub x2, x2, #1; b 3b",
    "4: sub x2, x2, #1; ldrb w4, [x1, x2]; strb w4, [x0, x2]; cbnz x2, 4b; ret",
    "memset:",
    "5: cbz x2, 9f; sub x2, x2, #1; strb w1, [x0, x2]; b 5b",
    "memcmp:",
    "bcmp:",
    "mov x3, x0; mov w0, wzr",
    "6: cbz x2, 9f; ldrb w4, [x3], #1; ldrb w5, [x1], #1; sub x2, x2, #1; sub w0, w4, w5; cbz w0, 6b; ret",
    "strlen:",
    "mov x1, x0; mov x0, #-1",
    "7: add x0, x0, #1; ldrb w2, [x1, x0]; cbnz w2, 7b",
    "9: ret",
    // The compiler's atomics ask it for newer instructions, and without them use those that every processor has.
    "getauxval:",
    "mov x0, xzr; ret",
    ".popsection",
);
