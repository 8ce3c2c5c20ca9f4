// Its function, its file and its source all try to be markup.
#include <stdlib.h>

void *volatile sink;

void odd(void) __asm__("\"</script><img src=x onerror=alert(1)>[u8; 3]&\033[2J\xff]]>\"");

#line 1 "<b>\033[31m.c"
__attribute__((noipa)) void odd(void) { sink = malloc(1 << 20); }
#line 11 "hostile_names.c"

int main(void) {
    odd(); // </template></code><script>alert(2)</script> &amp;
    return !sink;
}
