/* An NSS module for the names in /opt/lab/nss/hosts, as a site might have them in LDAP or NIS. */
#include <arpa/inet.h>
#include <netdb.h>
#include <nss.h>
#include <stdio.h>
#include <string.h>

struct answer {
    char *aliases[1], *addresses[2], name[64];
    struct in_addr address;
};

static int find(const char *name, struct in_addr *address)
{
    FILE *hosts = fopen("/opt/lab/nss/hosts", "re");
    char line[256], *rest, *first, *word;
    int found = 0;

    while (!found && fgets(line, sizeof line, hosts)) {
        first = strtok_r(line, " \n", &rest);
        while (!found && (word = strtok_r(NULL, " \n", &rest)))
            found = strcmp(word, name) == 0 && inet_aton(first, address);
    }
    fclose(hosts);
    return found;
}

enum nss_status _nss_lab_gethostbyname2_r(const char *name, int family, struct hostent *host,
                                          char *buffer, size_t size, int *error, int *h_error)
{
    struct answer *answer = (struct answer *)buffer;

    if (family != AF_INET || size < sizeof *answer || !find(name, &answer->address)) {
        *h_error = HOST_NOT_FOUND;
        return NSS_STATUS_NOTFOUND;
    }
    snprintf(answer->name, sizeof answer->name, "%s", name);
    answer->addresses[0] = (char *)&answer->address;
    answer->aliases[0] = answer->addresses[1] = NULL;
    *host = (struct hostent){answer->name, answer->aliases, AF_INET, 4, answer->addresses};
    return NSS_STATUS_SUCCESS;
}

enum nss_status _nss_lab_gethostbyname_r(const char *name, struct hostent *host, char *buffer,
                                         size_t size, int *error, int *h_error)
{
    return _nss_lab_gethostbyname2_r(name, AF_INET, host, buffer, size, error, h_error);
}
