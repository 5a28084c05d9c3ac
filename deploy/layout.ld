/* Gathers the code that a daemon seldom or never runs. The kernel maps a binary 64 kB at a time, so
   it would otherwise be resident along with its neighbours. A pattern that matches nothing costs
   only memory. */
SECTIONS {
  /* Exceptions to the patterns below. */
  .text.often : {
    *(.text._R*5alloc7raw_vec* .text._R*5alloc3vec* .text._R*4core3fmt*7Display* .text.*pkey_meth*)
    *(.text.*MatchesError* .text.*Process8standbys*)
  }
  .text.seldom : {
    /* Panics with a backtrace, help, manuals, other commands, and JSON. */
    *(.text.*gimli* .text.*addr2line* .text.*miniz_oxide* .text.*rustc_demangle* .text.*backtrace_rs*)
    *(.text.*clap_complete* .text.*clap_mangen* .text.*roff* .text.*clap_builder*output* .text.*clap_builder*error*)
    *(.text.*ikeep*cli*doctor* .text.*ikeep*cli*check* .text.*ikeep*daemon*cleanup* .text.*zmij*)
    /* What only some daemons use, each in a run of its own. */
    *(.text.*toml* .text.*ikeep*config*tunnels* .text.*ikeep*cli*args*Action* .text.*ikeep*cli*commands5ikeep*)
    *(.text.*ikeep*daemon*meeting*serde* .text.*serde*private* .text.*ikeep*daemon*standby*)
    *(.text.*dalek*)
    *(.text.*crypto_bigint* .text.*ikeep*modp*)
    *aws_lc_sys*:*p384*(.text .text.*)
    *aws_lc_sys*:*p521*(.text .text.*)
    *aws_lc_sys*:*(.text.*p384* .text.*p521*)
    /* aws-lc links every algorithm that its key type can name. */
    *aws_lc_sys*:*25519*(.text .text.*)
    *aws_lc_sys*:*mlkem*(.text .text.*)
    *aws_lc_sys*:*mldsa*(.text .text.*)
    *aws_lc_sys*:*keccak*(.text .text.*)
    *aws_lc_sys*:*sha*(.text .text.*)
    *aws_lc_sys*:*(.text.*mlk* .text.*mld* .text.*ml_* .text.*kem* .text.*KEM* .text.*dsa* .text.*DSA*)
    *aws_lc_sys*:*(.text.*rsa* .text.*RSA* .text.*p224* .text.*nohw* .text.*Keccak*)
    /* The C library's formatting, character sets and resolver. */
    *libc.a:*printf*(.text .text.*)
    *libc.a:strto[fd]*(.text .text.*)
    *libc.a:strtold*(.text .text.*)
    *libc.a:*gconv*(.text .text.*)
    *libc.a:w*ops.o(.text .text.*)
    *libc.a:str*case*-*(.text .text.*)
    *libc.a:getaddrinfo.o(.text .text.*)
    *libc.a:res*(.text .text.*)
    *libc.a:dns-*(.text .text.*)
    *libc.a:ns*(.text .text.*)
    *libc.a:files-*(.text .text.*)
  }
} INSERT AFTER .text;

SECTIONS {
  .rodata.seldom : {
    *aws_lc_sys*:*25519*(.rodata .rodata.*)
    *(.rodata.*p384* .rodata.*p521* .rodata.*dalek* .rodata.*zmij*)
  }
} INSERT AFTER .rodata;
